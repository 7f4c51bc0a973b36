// The many-token int8 matmul on Arm's matrix instructions. Integer sums are exact and the float step is shared, so the
// bits equal the NEON kernel's.
#pragma once

#include "kernels/int8_blocks.h"

namespace nspeed::NS_ISA {

constexpr int kMatrixTokens = 2 * kMatrixPairs;
// Below this, unpacking and pairing the rows take more instructions than they save.
constexpr int kLeastMatrixTokens = 8;
inline decltype(Arithmetic::matmul) few_token_matmul;

// A tile's activations for one block, in pairs of tokens. An odd last token is paired with itself.
struct TokenPairs {
  alignas(kCacheLine) int8_t pairs[kMatrixPairs][2 * kSuperGroup];

  NS_INLINE void fill(const Int8Block& block, const Operand& x, int token, int tokens) {
    const size_t rows = x.rows;
    for (int start = block.start, stop = block.stop; start < stop; start += kInt8Slab) {
      const int8_t* slab = static_cast<const int8_t*>(x.values) + (start / kInt8Slab * rows + token) * kInt8Slab;
      for (int t = 0; t < tokens; t += 2, slab += 2 * kInt8Slab) {
        const int8_t* const second = t + 1 < tokens ? slab + kInt8Slab : slab;
        int8_t* const out = pairs[t / 2] + start % kSuperGroup * 2;
        for (int k = 0; k < lesser(kInt8Slab, stop - start); k += kLanes) {
          MatrixDot::pair_tokens(slab + k, second + k, out + 2 * k);
        }
      }
    }
  }
};

// Adds T tokens x one panel, whose rows are paired in `codes`, to out[T][kBlockRows].
template <int T>
__attribute__((noinline)) void matrix_tile(const Int8Block& block, int panel, const uint8_t* codes,
                                           const TokenPairs& tokens, const Operand& x, int token, float* out) {
  constexpr int kPairs = ceil_div(T, 2);
  const int width = block.stop - block.start, group = x.group, centre = -block.bias;
  const GroupStats* stats = x.stats + static_cast<size_t>(block.start >> __builtin_ctz(group)) * x.rows + token;
  const int8_t* inputs = tokens.pairs[0];
  for (int k = 0, run = 0; k < width; k += group, ++run, stats += x.rows) {
    MatrixDot dots[kPairs];
    NS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      dots[pair].start(stats[2 * pair].sum * centre, stats[lesser(2 * pair + 1, T - 1)].sum * centre);
    }
    const int8_t* const end = inputs + 2 * lesser(group, width - k);
    do {
      MatrixDot::add(dots, codes, inputs, sizeof tokens.pairs[0]);
      codes += MatrixDot::kInputs * kLanes;
    } while ((inputs += MatrixDot::kOperandBytes) < end);
    const auto finish = [&](auto has_offset) NS_LAMBDA {
      const PanelScales& groups = block.groups[panel];
      NS_UNROLL for (int t = 0; t < T; ++t) {
        // Opaque, so that one token's loads wait until the tokens before it have freed their registers.
        float* const y = opaque(out + t * kBlockRows);
        store(y, add_group<decltype(has_offset)::value>(load(y), dots[t / 2].total(t % 2), splat(stats[t].scale),
                                                        splat(stats[t].total), load(groups.scales[run]),
                                                        load(groups.offsets[run])));
      }
    };
    block.has_offset ? finish(Constant<true>{}) : finish(Constant<false>{});
  }
}

inline void i8mm_matmul(const Weight& w, Panels panels, const Operand& x, int first, int count, float* out) {
  if (count < kLeastMatrixTokens) return few_token_matmul(w, panels, x, first, count, out);
  clear_sums(out, count);
  for_each_block(w, panels, x.group, [&](const Int8Block& block, ByteCodes& bytes) NS_LAMBDA {
    for (int p = 0, width = block.stop - block.start; p < panels.count; ++p) {
      for (int k = 0; k < width; k += MatrixDot::kInputs) MatrixDot::pair_rows(bytes.panels[p] + k * kLanes);
    }
    NextCodes next(w, block, ceil_div(count, kMatrixTokens));
    TokenPairs tokens;
    for (int t = 0; t < count; t += kMatrixTokens) {
      next.fetch_slice();
      tokens.fill(block, x, first + t, lesser(kMatrixTokens, count - t));
      with_constant<1, kMatrixTokens>(count - t, [&](auto tile) NS_LAMBDA {
        for (int p = 0; p < panels.count; ++p) {
          matrix_tile<decltype(tile)::value>(block, p, bytes.panels[p], tokens, x, first + t,
                                             out + t * kBlockRows + p * kLanes);
        }
      });
    }
  });
}

}  // namespace nspeed::NS_ISA
