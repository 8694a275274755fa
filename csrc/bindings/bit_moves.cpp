// The binding that moves bits within records.
#include "bit_moves.h"

#include "bindings/boundary.h"

namespace fewbits::bindings {
namespace {

void move_bits(Array<const uint8_t, 3> source, Matrix<const int64_t> moves,
               Vector<const uint8_t> flip, Matrix<uint8_t> target, int threads) {
  const int64_t pieces = source.shape(0), records = source.shape(1), piece_bytes = source.shape(2);
  const int64_t target_bytes = flip.size();
  require_shape(target, {records, target_bytes}, "the target does not match the records");
  require(moves.shape(1) == 3, "a move is a source, a target and a width");
  if (target.size() == 0) return;
  const int64_t source_bits = 8 * pieces * piece_bytes, target_bits = 8 * target_bytes;
  require(source_bits > 0 && std::max(source_bits, target_bits) < INT32_MAX,
          "bad size of a record");
  BitMoves mover(pieces, piece_bytes, target_bytes);
  for (const int64_t* move = moves.data(); move < moves.data() + moves.size(); move += 3) {
    const int64_t from = move[0], to = move[1], width = move[2];
    require(std::min({from, to, width}) >= 0 && from <= source_bits - width &&
                to <= target_bits - width,
            "a move leaves its record");
    mover.add(from, to, width);
  }
  mover.run(source.data(), records, flip.data(), target.data(), std::max(threads, 1));
}

}  // namespace

void define_bit_moves(nb::module_& m) {
  m.def("move_bits", move_bits, array_arg("source"), array_arg("moves"), array_arg("flip"),
        array_arg("target"), "threads"_a, no_gil);
}

}  // namespace fewbits::bindings
