// Compiled once for each instruction set, which FEWBITS_ISA and FEWBITS_SIMD_HEADER name.
#include "kernels/accumulators.h"
#include "kernels/adamw.h"
#include "kernels/backward.h"
#include "kernels/elementwise.h"
#include "kernels/program.h"
#include "kernels/tiles.h"

#define FEWBITS_QUOTE(name) #name
#define FEWBITS_NAME(name) FEWBITS_QUOTE(name)

namespace fewbits::FEWBITS_ISA {

extern const Kernels kernels = {
    FEWBITS_NAME(FEWBITS_ISA),
    extents,
    encode<float>,
    encode<double>,
    encode_whole<int32_t>,
    encode_whole<int64_t>,
    convert,
    round_to_int32,
    decode,
    residuals,
    tiled_bytes,
    tile,
    untile,
    linear,
    combine_rows,
    look_up,
    write_rows,
    run_program,
    rounded_sums,
    tensor_core_sums,
    are_tame,
    adamw,
};

}  // namespace fewbits::FEWBITS_ISA
