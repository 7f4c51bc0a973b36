// The trellis encoder: an exact tail-biting Viterbi search over each panel's ring of 16 rows. A lane is a panel.
//
// A state is 2 b1 + b2, from the path bits of the two rows before. A row with the path bit b takes its value from the
// subset 2 b1 + (b ^ b2), and leads to the state 2 b + b1.
#pragma once

#include "quantizer/nearest.h"

namespace nspeed::NS_ISA {

constexpr int kStates = 4;
// An error counts up to this many steps, which keeps every path's loss finite.
constexpr float kFarthestSteps = 1e6f;

struct RingLosses {
  F32 of_subset[kLanes][kStates];
  const float* missing;  // A missing row has code 0, so this is added where its path bit is 1.
};

// Goes round the ring from the states' `losses`. With Trace, each state's path follows it: place r sets bit r + 2.
template <bool Trace>
NS_INLINE void go_round(const RingLosses& ring, F32 (&losses)[kStates], I32 (&paths)[kStates]) {
  for (int r = 0; r < kLanes; ++r) {
    F32 next[kStates];
    I32 next_paths[kStates];
    NS_UNROLL for (int state = 0; state < kStates; ++state) {
      const int bit = state / 2, from = state % 2 * 2;
      const F32 first = losses[from] + ring.of_subset[r][from + bit];
      const F32 second = losses[from + 1] + ring.of_subset[r][from + 1 - bit];
      next[state] = min(second, first);
      if (bit) next[state] = next[state] + load(ring.missing + r * kLanes);
      if constexpr (Trace) {
        next_paths[state] = as_int(if_less(second, first, as_float(paths[from + 1]), as_float(paths[from])));
        if (bit) next_paths[state] = next_paths[state] | splat_int(4u << r);
      }
    }
    NS_UNROLL for (int state = 0; state < kStates; ++state) {
      losses[state] = next[state];
      if constexpr (Trace) paths[state] = next_paths[state];
    }
  }
}

// A ring must end in the state that it starts from, with the two bits swapped.
constexpr int end_state(int start) { return start / 2 + start % 2 * 2; }

// Each of the four starts is tried, and only the best is traced.
inline I32 best_paths(const RingLosses& ring) {
  const F32 zero = splat(0.f), never = splat(INFINITY);
  F32 losses[kStates], least = never, best = zero;
  I32 paths[kStates];
  repeat<kStates>([&](auto start) NS_LAMBDA {
    NS_UNROLL for (int state = 0; state < kStates; ++state) losses[state] = state == start.value ? zero : never;
    go_round<false>(ring, losses, paths);
    best = if_less(losses[end_state(start.value)], least, splat(start.value), best);
    least = min(losses[end_state(start.value)], least);
  });
  const auto if_best = [&](int state, F32 yes, F32 no)
                           NS_LAMBDA { return if_less(abs(best - splat(state)), splat(0.5f), yes, no); };
  NS_UNROLL for (int state = 0; state < kStates; ++state) {
    losses[state] = if_best(state, zero, never);
    paths[state] = splat_int(state);
  }
  go_round<true>(ring, losses, paths);
  F32 path = as_float(paths[0]);
  NS_UNROLL for (int state = 1; state < kStates; ++state) path =
      if_best(state, as_float(paths[end_state(state)]), path);
  return as_int(path);
}

inline void round_rings(const Codebook& book, const Column& column, const float* missing) {
  constexpr int kCount = kLanes * kLanes;
  alignas(kCacheLine) uint32_t cells[kCount], nearest[kCount];
  F32 halves[kLanes], largest = splat(0.f);
  for (int r = 0; r < kLanes; ++r) {
    const F32 scale = load(column.scales[r].scale);
    const F32 steps = load(column.wanted.data + r * column.wanted.stride) * inverse_or_zero(scale);
    halves[r] = clamp(steps, splat(-kFarthestSteps), splat(kFarthestSteps)) * splat(2.f);
    // On a cell's border, the cells on both sides have a nearest value.
    const F32 cell = halves[r] + splat(kTrellisCells / 2 - 0.5f);
    store(cells + r * kLanes, round_to_int(clamp(cell, splat(0.f), splat(kTrellisCells - 1))));
    largest = max(scale, largest);
  }
  NS_UNROLL for (int i = 0; i < kCount; ++i) nearest[i] = book.cell_values[cells[i]];

  RingLosses ring;
  ring.missing = missing;
  const F32 to_relative = inverse_or_zero(largest);
  for (int r = 0; r < kLanes; ++r) {
    const F32 weight = load(column.scales[r].scale) * to_relative;
    const I32 four = load_int(nearest + r * kLanes);
    NS_UNROLL for (int subset = 0; subset < kStates; ++subset) {
      const F32 error = (halves[r] - to_float(shift_signed(four << (24 - 8 * subset), 24))) * weight;
      ring.of_subset[r][subset] = error * error;
    }
  }

  const I32 paths = best_paths(ring);
  for (int r = 0; r < kLanes; ++r) {
    store(cells + r * kLanes, load_int(cells + r * kLanes) << 3 | (paths >> r & splat_int(7)));
  }
  alignas(kCacheLine) float values[kCount];
  const uint8_t* const cell_codes = reinterpret_cast<const uint8_t*>(book.cell_codes);
  for (int r = 0; r < kLanes; ++r) {
    uint8_t* const codes = column.codes + r * column.weights.stride;
    NS_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const uint8_t code = codes[lane] = cell_codes[cells[r * kLanes + lane]];
      values[r * kLanes + lane] = book.values[code];
    }
  }
  for (int r = 0; r < kLanes; ++r) {
    float* const weights = column.weights.data + r * column.weights.stride;
    store(weights, load(weights) - load(values + r * kLanes) * load(column.scales[r].scale));
  }
}

}  // namespace nspeed::NS_ISA
