// Compiles the products of int8 compute for spans of whole chunks.
#include "kernels/int8_tiles.h"

namespace fewbits::FEWBITS_ISA {

template void IntegerKernel::multiply_in_parts<1>(const Linear&, uint8_t*, int64_t, int64_t,
                                                  uint8_t*) const;

}  // namespace fewbits::FEWBITS_ISA
