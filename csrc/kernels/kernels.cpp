// The table of kernels. Each .cpp file here is compiled once for each instruction set, which
// FEWBITS_ISA and FEWBITS_SIMD_HEADER name. The linear products have files of their own, so that
// several cores share the work.
#include "kernels/accumulators.h"
#include "kernels/adamw.h"
#include "kernels/backward.h"
#include "kernels/elementwise.h"
#include "kernels/grids.h"
#include "kernels/program.h"
#include "kernels/tiles.h"
#include "kernels/viterbi.h"

#define FEWBITS_QUOTE(name) #name
#define FEWBITS_NAME(name) FEWBITS_QUOTE(name)

namespace fewbits::FEWBITS_ISA {

template bool encode_run(Run<float>, const Element&, RoundingRule, uint32_t*);

extern const Kernels kernels = {
    FEWBITS_NAME(FEWBITS_ISA),
    extents,
    encode<float>,
    encode<double>,
    encode_from_integers<int32_t>,
    encode_from_integers<int64_t>,
    convert,
    round_to_int32,
    decode,
    residuals,
    search_grids,
    search_trellis,
    tiled_bytes,
    tile,
    untile,
    linear,
    linear_backward,
    look_up,
    write_rows,
    run_program,
    rounded_sums,
    tensor_core_sums,
    gradients_in_range,
    adamw,
};

}  // namespace fewbits::FEWBITS_ISA
