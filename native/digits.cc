// Reads lines whose fields are short integers; data/conversion/digits.py states the contract.
//
// Field lengths are too irregular to predict, so nothing here branches on them: one pass lists
// where a line's fields end, and each field is then converted as one 64-bit word.
#include <cstdint>
#include <cstring>
#include <limits>

#include "export.h"

namespace recjax {
namespace {

constexpr uint64_t kOnes = 0x0101010101010101;
constexpr uint64_t kHighBits = 0x80 * kOnes;
constexpr uint64_t kZeros = '0' * kOnes;

uint64_t Load(const char* at) {
  uint64_t word;
  std::memcpy(&word, at, 8);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
  word = __builtin_bswap64(word);
#endif
  return word;
}

// The high bit of each byte that equals `byte`.
uint64_t Equal(uint64_t word, uint8_t byte) {
  word ^= byte * kOnes;
  return ~(((word & ~kHighBits) + ~kHighBits) | word) & kHighBits;
}

// The high bit of each byte from `low` to `high`. Bytes must be below 128.
uint64_t Within(uint64_t word, uint8_t low, uint8_t high) {
  return (word + (128 - low) * kOnes) & ~(word + (127 - high) * kOnes) & kHighBits;
}

// The `length` characters before `end`, at most 8, with "0" in front of them.
uint64_t Padded(const char* end, int64_t length) {
  const int shift = 4 * (8 - (length > 8 ? 8 : length));  // Twice, as 64 is no valid shift.
  return (((Load(end - 8) ^ kZeros) >> shift >> shift) << shift << shift) ^ kZeros;
}

// Joins eight digits, the most significant in the lowest byte.
template <uint64_t kBase>
uint32_t Combine(uint64_t digits) {
  digits = (digits * (1 + (kBase << 8)) >> 8) & 0x00FF00FF00FF00FF;
  digits = (digits * (1 + (kBase * kBase << 16)) >> 16) & 0x0000FFFF0000FFFF;
  return digits * (1 + (kBase * kBase * kBase * kBase << 32)) >> 32;
}

uint32_t Hex(const char* end, int64_t length, uint64_t& bad) {
  const uint64_t word = Padded(end, length);
  const uint64_t letters = Within(word | 0x20 * kOnes, 'a', 'f');
  bad |= ((word | ~(Within(word, '0', '9') | letters)) & kHighBits) | (length > 8);
  return Combine<16>((word & 0x0F * kOnes) + (letters >> 7) * 9);
}

float Decimal(const char* end, int64_t length, uint64_t& bad) {
  static constexpr float kFactors[] = {1, -1, std::numeric_limits<float>::quiet_NaN()};
  const bool negative = (end[-length] == '-') & (length > 1);
  const uint64_t word = Padded(end, length - negative);
  const uint32_t value = Combine<10>(word & 0x0F * kOnes);
  // From 2**24 on, float32 would round.
  bad |= ((word | ~Within(word, '0', '9')) & kHighBits) | (length > 8) | (value >> 24);
  return static_cast<float>(value) * kFactors[negative + 2 * (length == 0)];
}

// Writes the offset of each delimiter in `line` to `ends`, and returns how many there are, or
// more than `limit` if there are too many. It writes up to 72 entries past the limit.
int64_t FindDelimiters(const char* line, int64_t size, char delimiter, int64_t limit,
                       int64_t* ends) {
  int64_t count = 0;
  for (int64_t start = 0; start < size && count <= limit; start += 64) {
    uint64_t bits = 0;
    for (int i = 0; i < 8; ++i) {
      const uint64_t found = Equal(Load(line + start + 8 * i), delimiter);
      bits |= (found * 0x0002040810204081 >> 56) << 8 * i;  // Gathers the eight high bits.
    }
    if (size - start < 64) bits &= (uint64_t{1} << (size - start)) - 1;
    while (bits) {
      for (int i = 0; i < 8; ++i) {
        ends[count] = start + __builtin_ctzll(bits | uint64_t{1} << 63);
        count += bits != 0;
        bits &= bits - 1;
      }
    }
  }
  return count;
}

}  // namespace

// `text` holds `num_rows` lines that each end in LF, with 8 readable bytes before it and 64 after.
// `ends` is scratch space for `num_fields + 80` numbers. Returns whether all lines were read.
RECJAX_EXPORT bool recjax_parse_digits(const char* text, int64_t size, int64_t num_rows,
                                       int64_t delimiter, int64_t num_fields, int64_t* ends,
                                       const int64_t* decimal, int64_t num_decimal, float* floats,
                                       const int64_t* hex, int64_t num_hex, uint32_t* keys) {
  const char* const stop = text + size;
  *ends++ = -1;
  for (int64_t row = 0; row < num_rows; ++row) {
    const char* line = text;
    text = static_cast<const char*>(std::memchr(line, '\n', stop - line)) + 1;
    int64_t length = text - 1 - line;
    length -= length > 0 && line[length - 1] == '\r';
    if (FindDelimiters(line, length, delimiter, num_fields, ends) != num_fields - 1) return false;
    ends[num_fields - 1] = length;
    uint64_t bad = 0;
    for (int64_t i = 0; i < num_decimal; ++i) {
      const int64_t* end = ends + decimal[i];
      floats[i * num_rows + row] = Decimal(line + end[0], end[0] - end[-1] - 1, bad);
    }
    for (int64_t i = 0; i < num_hex; ++i) {
      const int64_t* end = ends + hex[i];
      keys[i * num_rows + row] = Hex(line + end[0], end[0] - end[-1] - 1, bad);
    }
    if (bad) return false;
  }
  return true;
}

}  // namespace recjax
