// Lets a processor without AMX run the kernels' tile instructions. Each one raises SIGILL there,
// and the handler decodes it and does what Intel's manual says. So the check covers the assembly
// itself, with its order of operands. A processor with AMX runs the instructions instead.
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Configuration {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

thread_local Configuration configuration;
thread_local uint8_t tiles[kTiles][kMaxRows][kMaxRowBytes];
std::atomic<int> configured_threads{0};

// Stops where the processor would fault. The signal is synchronous, so printing is safe.
void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "AMX: %s\n", rule);
  std::_Exit(1);
}

void configure(Configuration next) {
  if (next.palette == 0) next = {};
  require(next.palette <= 1 && next.start_row == 0, "the palette must be 0 or 1, from row 0");
  for (const uint8_t byte : next.reserved) require(byte == 0, "reserved bytes must be zero");
  for (int t = 0; t < 16; ++t) {
    require(next.rows[t] <= (t < kTiles ? kMaxRows : 0) && next.row_bytes[t] <= kMaxRowBytes &&
                (next.rows[t] == 0) == (next.row_bytes[t] == 0),
            "a tile has an impossible shape");
  }
  configured_threads += next.palette - configuration.palette;
  configuration = next;
  std::memset(tiles, 0, sizeof tiles);
}

int rows_of(int tile) {
  require(tile < kTiles && configuration.rows[tile] > 0, "a tile is not configured on this thread");
  require(configuration.row_bytes[tile] % 4 == 0, "a tile's rows must be whole words");
  return configuration.rows[tile];
}

void multiply_signed_by_unsigned(int sums, int a, int b) {
  const uint16_t* row_bytes = configuration.row_bytes;
  require(sums != a && sums != b && a != b, "a product needs three different tiles");
  require(rows_of(sums) == rows_of(a) && row_bytes[a] == 4 * rows_of(b) &&
              row_bytes[sums] == row_bytes[b],
          "the shapes of a product do not match");
  for (int row = 0; row < rows_of(sums); ++row) {
    for (int byte = 0; byte < row_bytes[sums]; byte += 4) {
      uint32_t sum;
      std::memcpy(&sum, &tiles[sums][row][byte], 4);
      for (int k = 0; k < row_bytes[a]; ++k) {
        sum += int8_t(tiles[a][row][k]) * tiles[b][k / 4][byte + k % 4];
      }
      std::memcpy(&tiles[sums][row][byte], &sum, 4);
    }
  }
}

// An instruction with a three-byte VEX prefix. A tile's load or store takes the scaled index as its
// stride, where other instructions add it to the address.
struct Instruction {
  explicit Instruction(const greg_t* registers) {
    constexpr int by_number[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    require(code[0] == 0xC4 && (code[1] & 31) == 2, "an illegal instruction is not AMX's");
    const int mode = code[4] >> 6, high_index = ~code[1] >> 3 & 8, high_base = ~code[1] >> 2 & 8;
    operation = code[3] << 4 | (code[2] & 3);
    reg = code[4] >> 3 & 7, rm = code[4] & 7, vvvv = ~code[2] >> 3 & 15;
    has_address = mode != 3;
    if (!has_address) return;
    int base = rm;
    if (rm == 4) {
      const int sib = code[length++], index = (sib >> 3 & 7) | high_index;
      if (index != 4) scaled_index = registers[by_number[index]] * (1 << (sib >> 6));
      base = sib & 7;
    }
    require(mode != 0 || base != 5, "the emulation needs a base register");
    int32_t displacement = 0;
    if (mode == 1) displacement = int8_t(code[length++]);
    if (mode == 2) std::memcpy(&displacement, code + length, 4), length += 4;
    address = reinterpret_cast<uint8_t*>(registers[by_number[base | high_base]] + displacement);
  }
  int operation, reg, rm, vvvv, length = 5;
  bool has_address;
  uint8_t* address = nullptr;
  int64_t scaled_index = 0;
};

// Each is an opcode, followed by a digit for its prefix: none, 66, F3 or F2.
enum Operation {
  ldtilecfg_or_tilerelease = 0x490,
  sttilecfg = 0x491,
  tilezero = 0x493,
  tilestored = 0x4B2,
  tileloadd = 0x4B3,
  tdpbsud = 0x5E2,
};

void emulate(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction i(registers);
  switch (i.operation) {
    case ldtilecfg_or_tilerelease: {
      Configuration next{};
      if (i.has_address) std::memcpy(&next, i.address + i.scaled_index, sizeof next);
      configure(next);
      break;
    }
    case sttilecfg:
      std::memcpy(i.address + i.scaled_index, &configuration, sizeof configuration);
      break;
    case tilezero:
      std::memset(tiles[i.reg], 0, rows_of(i.reg) * kMaxRowBytes);
      break;
    case tilestored:
    case tileloadd:
      for (int row = 0; row < rows_of(i.reg); ++row) {
        uint8_t *tile = tiles[i.reg][row], *memory = i.address + row * i.scaled_index;
        const bool is_load = i.operation == tileloadd;
        std::memcpy(is_load ? tile : memory, is_load ? memory : tile,
                    configuration.row_bytes[i.reg]);
      }
      break;
    case tdpbsud:
      multiply_signed_by_unsigned(i.reg, i.rm, i.vvvv);
      break;
    default:
      require(false, "the emulation lacks an instruction");
  }
  registers[REG_RIP] += i.length;
}

// Stands for another library in the process, which has configured the main thread's tiles.
constexpr Configuration kForeign{1, 0, {}, {8}, {3}};

void check_at_exit() {
  Configuration left;
  asm volatile("sttilecfg (%0); tilerelease" : : "r"(&left) : "memory");
  require(!std::memcmp(&left, &kForeign, sizeof left), "another library's configuration was lost");
  require(configured_threads == 0, "a thread did not release its tiles");
}

__attribute__((constructor)) void install() {
  constexpr long request_permission = 0x1023, tile_data = 18;
  if (syscall(SYS_arch_prctl, request_permission, tile_data) != 0) {
    struct sigaction action = {};
    action.sa_sigaction = emulate;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGILL, &action, nullptr);
  }
  asm volatile("ldtilecfg (%0)" : : "r"(&kForeign) : "memory");
  std::atexit(check_at_exit);
}

}  // namespace
