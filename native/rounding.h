// Rows of bfloat16, and their stochastic rounding, which recjax/embeddings/rounding.py defines.
#pragma once

#include <cstdint>

namespace recjax {

// The upper half of a float.
using Half = uint16_t;

struct Rounding {
  uint32_t salt;
  int64_t num_pieces;
  const uint32_t *first_rows, *bases, *strides;  // [num_pieces]
  const uint32_t* multipliers;                   // [num_pieces, dim]
  const float* tags;                             // [rows], or null if the pieces give them

  // Returns the piece of `row`, which is `piece` or a later one.
  int64_t Advance(int64_t piece, uint32_t row) const {
    while (piece + 1 < num_pieces && first_rows[piece + 1] <= row) ++piece;
    return piece;
  }

  uint32_t Word(int64_t piece, uint32_t row) const {
    const uint32_t tag = tags ? static_cast<uint32_t>(tags[row])
                              : (bases[piece] + row * strides[piece]) & 0xFFFFFF;
    uint32_t word = tag ^ salt;
    word = (word ^ word >> 16) * 0x85EBCA6B;
    word = (word ^ word >> 13) * 0xC2B2AE35;
    return word ^ word >> 16;
  }
};

}  // namespace recjax
