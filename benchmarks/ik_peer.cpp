// The few calls of ik_llama.cpp that ik_peer.py needs. Its structs change too often for ctypes.
#include "llama.h"

extern "C" {

llama_context* open_peer(const char* path, int tokens, int threads, bool repacks, ggml_type cache) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = tokens;
  options.n_threads = options.n_threads_batch = threads;
  options.type_k = options.type_v = cache;
  options.only_active_experts = true;
  llama_model_params loading = llama_model_default_params();
  loading.use_mmap = false, loading.mla = options.mla_attn;
  loading.repack_tensors = repacks, loading.merge_qkv = loading.merge_up_gate_exps = !repacks;
  llama_model* model = llama_model_load_from_file(path, loading);
  return model ? llama_init_from_model(model, options) : nullptr;
}

void close_peer(llama_context* context) {
  auto* model = const_cast<llama_model*>(llama_get_model(context));
  llama_free(context);
  llama_free_model(model);
}

void truncate_peer(llama_context* context, int tokens) {
  if (tokens == 0) return llama_kv_cache_clear(context);
  llama_kv_cache_seq_rm(context, 0, tokens, -1);
}

int vocabulary_of(llama_context* context) { return llama_n_vocab(llama_get_model(context)); }

float* run_peer(llama_context* context, const int* tokens, int count, int first, bool all_logits) {
  llama_batch batch = llama_batch_init(count, 0, 1);
  for (int i = 0; i < count; ++i) {
    batch.token[i] = tokens[i], batch.pos[i] = first + i, batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0, batch.logits[i] = all_logits || i == count - 1;
  }
  batch.n_tokens = count;
  const int failure = llama_decode(context, batch);
  llama_batch_free(batch);
  return failure ? nullptr : llama_get_logits(context);
}
}
