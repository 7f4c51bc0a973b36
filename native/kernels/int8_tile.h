// The inner loop of the int8 matmul. Sums stay integer within a group, then take one float step.
#pragma once

#include "kernels/codes.h"
#include "kernels/prefetch.h"

namespace nspeed::NS_ISA {

constexpr bool kHasFusedDot = Dot<4>::kBestRun == 1;
// The most tokens in a tile that reads the file's codes.
constexpr int kStreamTokens = lesser(8, kIntAccumulators);
// With few registers, such a tile stores the bytes that it unpacks, and the tiles of further tokens read those.
constexpr bool kKeepsBytes = kIntAccumulators < 2 * kStreamTokens;

// Where only the memory's speed counts, codes are fetched far ahead into the L2 cache. With AVX2 the arithmetic has no
// time to wait for that cache.
constexpr bool is_far(int tokens) { return kHasFusedDot && tokens <= 2; }

NS_INLINE I32 splat_four(const int8_t* activations) {
  uint32_t four;
  memcpy(&four, activations, sizeof four);
  return splat_int(four);
}

// Some inputs of up to 64 rows of a weight.
struct Int8Block {
  const uint8_t* codes[kBlockPanels];
  const uint8_t* table;
  int panels, start, stop, bias;
  bool has_offset;
  Lookahead lookahead;
  PanelScales groups[kBlockPanels];

  // Only for tiles that read the file's codes.
  int spacing = 0;          // Between the panels' columns in `out`.
  uint8_t* kept = nullptr;  // Room for one panel's codes as bytes.

  NS_INLINE Int8Block(const Weight& w, int count)
      : table(w.byte_table), panels(count), bias(code_bias(w)), has_offset(w.offset != Offset::kNone) {}
};

// A block's codes as bytes.
struct ByteCodes {
  alignas(kCacheLine) uint8_t panels[kBlockPanels][kSuperGroup * kLanes];
};

// The units that one pass of the inner loop takes.
template <class Codes>
constexpr int kRunUnits = Dot<Codes::kRange>::kBestRun > kUnitTiles ? 2 : 1;

// Unrolled, such a loop would outgrow the CPU's cache of decoded instructions.
#define NS_ROLLED _Pragma("GCC unroll 1")

// The integer sums of one group, for T tokens x P panels.
template <class Codes, int T, int P>
class GroupSums {
 public:
  static constexpr bool kKeeps = Codes::kFromMemory && kKeepsBytes && T == kStreamTokens;

  NS_INLINE GroupSums(const GroupStats* stats, int bias) {
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const I32 correction = splat_int(stats[t].sum * (Sum::kBias - bias));
      NS_UNROLL for (int p = 0; p < P; ++p) {
        dots_[kChains - 1][t][p].sum = splat_int(0);
        dots_[0][t][p].sum = correction;
      }
    }
  }

  // Adds the products of `Units` x 16 inputs.
  template <int Units>
  NS_INLINE void add(const uint8_t* const (&codes)[P], const uint8_t* table, size_t ahead, const int8_t* x,
                     uint8_t* __restrict kept) {
    constexpr int kSteps = Units * kUnitTiles;
    if constexpr (Codes::kFromMemory) {
      NS_UNROLL for (int p = 0; p < P; ++p) prefetch_codes<is_far(T)>(codes[p], ahead, Units * Codes::kUnitBytes);
    }
    if constexpr (Codes::kIsPipelined && T <= 2) {
      Codes::template pipeline<Units>(codes[0], table, [&](auto step, auto tile, I32 bytes) NS_LAMBDA {
        multiply<decltype(step)::value, kSteps>({Sum::operand(bytes)}, x + 4 * tile.value);
      });
    } else {
      repeat<kSteps>([&](auto step) NS_LAMBDA {
        constexpr int kStep = decltype(step)::value;
        typename Sum::Operand weights[P];
        NS_UNROLL for (int p = 0; p < P; ++p) {
          const uint8_t* unit = codes[p] + kStep / kUnitTiles * Codes::kUnitBytes;
          const I32 bytes = Codes::template tile<kStep % kUnitTiles>(unit, table);
          if constexpr (kKeeps) store(kept + kStep * kCacheLine, bytes);
          weights[p] = Sum::operand(bytes);
        }
        multiply<kStep, kSteps>(weights, x + 4 * kStep);
      });
    }
  }

  NS_INLINE I32 total(int t, int p) const {
    return kChains == 1 ? dots_[0][t][p].sum : dots_[0][t][p].sum + dots_[kChains - 1][t][p].sum;
  }

 private:
  using Sum = Dot<Codes::kRange>;
  // A fused dot product is slow to give its result, so in a small tile alternate steps go to separate sums.
  static constexpr int kChains = T * P <= 2 && Sum::kBestRun == 1 ? 2 : 1;

  template <int Step, int Steps>
  NS_INLINE void multiply(const typename Sum::Operand (&weights)[P], const int8_t* x) {
    NS_UNROLL for (int t = 0; t < T; ++t) {
      const I32 activations = splat_four(x + t * kInt8Slab);
      NS_UNROLL for (int p = 0; p < P; ++p) {
        dots_[Step % kChains][t][p].template add<Step / kChains, Step + kChains >= Steps>(weights[p], activations);
      }
    }
  }

  Sum dots_[kChains][T][P];
};

// The float step, for one token, one panel and one group. Every int8 kernel ends in it, so all give the same bits.
template <bool HasOffset>
NS_INLINE F32 add_group(F32 y, I32 sum, F32 token_scale, F32 token_total, F32 scale, F32 offset) {
  y = fma(to_float(sum), token_scale * scale, y);
  return HasOffset ? fma(token_total, offset, y) : y;
}

// The usual case, which has loops of fixed lengths: each slab of inputs is one group, and there are no offsets.
NS_INLINE bool has_whole_slabs(const Weight& w, const Operand& x) {
  return x.group == kInt8Slab && w.columns % kInt8Slab == 0 && w.offset == Offset::kNone;
}

// Adds T tokens x P panels of the block's product to out[T][kBlockRows].
template <class Codes, int T, int P, bool WholeSlabs = false>
__attribute__((noinline)) void int8_tile(const Int8Block& block, int panel, const Operand& x, int token, float* out) {
  constexpr bool kSmall = T * P <= 2;  // Then it has registers for its outputs.
  const uint8_t* codes[P];
  NS_UNROLL for (int p = 0; p < P; ++p) codes[p] = block.codes[panel + p];
  alignas(kLanes) uint8_t table[sizeof Weight::byte_table];  // A copy, which the stores cannot alias.
  if constexpr (Codes::kFromMemory) memcpy(table, block.table, sizeof table);
  uint8_t* kept = block.kept;
  const unsigned group = WholeSlabs ? kInt8Slab : x.group, stop = block.stop;
  const int bias = block.bias;
  const size_t rows = x.rows, spacing = Codes::kFromMemory ? block.spacing : kLanes;
  const GroupStats* stats = x.stats + (block.start >> __builtin_ctz(group)) * rows + token;
  const int8_t* const values = static_cast<const int8_t*>(x.values) + token * kInt8Slab;
  const PanelScales* const groups = block.groups + panel;
  out += panel * spacing;
  F32 held[T][P];
  if constexpr (kSmall) {
    NS_UNROLL for (int i = 0; i < T * P; ++i) held[i / P][i % P] = load(out + i / P * kBlockRows + i % P * spacing);
  }

  for (unsigned k = block.start, run = 0; k < stop; k += group, ++run, stats += rows) {
    GroupSums<Codes, T, P> sums(stats, bias);
    const int8_t* inputs = values + k / kInt8Slab * rows * kInt8Slab + (WholeSlabs ? 0 : k % kInt8Slab);
    const int8_t* const end = inputs + lesser(group, stop - k);
    const size_t ahead = block.lookahead.codes(k);
    const auto add_units = [&](auto units) NS_LAMBDA {
      sums.template add<decltype(units)::value>(codes, table, ahead, inputs, kept);
      NS_UNROLL for (int p = 0; p < P; ++p) codes[p] += units.value * Codes::kUnitBytes;
      inputs += units.value * kLanes;
      if constexpr (GroupSums<Codes, T, P>::kKeeps) kept += units.value * kUnitTiles * kCacheLine;
    };
    if constexpr (WholeSlabs) {
      NS_ROLLED for (int i = 0; i < kInt8Slab; i += kRunUnits<Codes> * kLanes) add_units(Constant<kRunUnits<Codes>>{});
    } else if constexpr (kRunUnits<Codes> == 2) {
      while (end - inputs > kLanes) add_units(Constant<2>{});
      if (inputs < end) add_units(Constant<1>{});
    } else {
      do add_units(Constant<1>{});
      while (inputs < end);
    }
    const auto finish = [&](auto has_offset) NS_LAMBDA {
      // Each branch makes `out` opaque to the compiler again. Otherwise GCC moves the loads before the loop, and then
      // spills what it loaded.
      float* const to = opaque(out);
      NS_UNROLL for (int t = 0; t < T; ++t) {
        const F32 token_scale = splat(stats[t].scale), total = splat(stats[t].total);
        NS_UNROLL for (int p = 0; p < P; ++p) {
          float* const y = to + t * kBlockRows + p * spacing;
          held[t][p] =
              add_group<decltype(has_offset)::value>(kSmall ? held[t][p] : load(y), sums.total(t, p), token_scale,
                                                     total, load(groups[p].scales[run]), load(groups[p].offsets[run]));
          if constexpr (!kSmall) store(y, held[t][p]);
        }
      }
    };
    if (!WholeSlabs && block.has_offset) {
      finish(Constant<true>{});
    } else {
      finish(Constant<false>{});
    }
  }
  if constexpr (kSmall) {
    NS_UNROLL for (int i = 0; i < T * P; ++i) store(out + i / P * kBlockRows + i % P * spacing, held[i / P][i % P]);
  }
}

// A kernel, and how many panels it takes.
struct Int8Tile {
  void (*add)(const Int8Block& block, int panel, const Operand& x, int token, float* out);
  int panels;
};

}  // namespace nspeed::NS_ISA
