#include "quantizer/rounding.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "check.h"
#include "quantizer/scratch.h"

namespace nspeed {
namespace {

void list_levels(Codebook& book) {
  std::map<float, int> levels;  // Of equal values, the first code stays.
  for (int code = 0; code < 1 << book.bits; ++code) {
    if (std::isfinite(book.values[code])) levels.emplace(book.values[code], code);
  }
  require(!levels.empty(), "no code has a finite value");
  for (const auto& [value, code] : levels) {
    const int i = book.levels++;
    book.level_values[i] = value;
    book.level_codes[i] = static_cast<float>(code);
    if (i) book.borders[i] = (book.level_values[i - 1] + value) / 2;
  }
}

void list_cells(Codebook& book, int path_bit) {
  for (int cell = 0; cell < kTrellisCells; ++cell) {
    const float middle = static_cast<float>(cell - kTrellisCells / 2) / 2 + 0.25f;
    for (int path = 0; path < 8; ++path) {
      const int second = path & 1, first = path >> 1 & 1, own = path >> 2;
      int best = -1;
      for (int stored = 0; stored < 1 << book.bits; ++stored) {
        const int code = stored | first << book.bits | second << (book.bits + 1);
        if ((stored >> path_bit & 1) != own) continue;
        if (best < 0 || std::abs(book.values[code] - middle) < std::abs(book.values[best] - middle)) best = code;
      }
      book.cell_codes[cell][path] = static_cast<uint8_t>(best);
      const uint32_t twice = static_cast<uint8_t>(static_cast<int>(2 * book.values[best]));
      if (!second) book.cell_values[cell] |= twice << 8 * (2 * first + own);
    }
  }
}

void check(const Kernels& kernels, const RoundingJob& job) {
  const size_t columns = job.columns;
  require(job.rows > 0 && job.columns > 0 && job.group > 0 && job.span >= job.group, "the shape is out of range");
  require(job.search.tries > 0, "a search tries at least one scale");
  require(job.finder ? job.span <= kDepth && job.book.map != CodeMap::kTrellis : job.span == job.group,
          "these groups do not fit their way of finding scales");
  require(job.span >= job.columns || (job.span % kLanes == 0 && (job.span & (job.span - 1)) == 0),
          "a span is the whole row, or a power of two from 16");
  if (!job.feedback) return;
  const auto& [order, costs, widening, lower, upper] = *job.feedback;
  require(order.size() == columns && costs.size() == columns && widening.size() == divide_up(columns, job.span) &&
              lower.size() == round_up(columns, kDepth) * kDepth && upper.size() == divide_up(columns, kDepth),
          "the Hessian's factor does not fit the matrix and its span");
  std::vector<bool> seen(columns);
  for (int at = 0; at < job.columns; ++at) {
    require(order[at] >= 0 && order[at] < job.columns && !seen[order[at]], "the order is not a permutation");
    require(order[at] / job.span == order[at - at % job.span] / job.span, "the order splits a span");
    seen[order[at]] = true;
  }
  for (int start = 0; start < job.columns; start += kDepth) {
    const ByteMatrix* const part = upper[start / kDepth].get();
    require(!part || (&part->kernels() == &kernels && part->rows() <= start && part->rows() % kDepth == 0 &&
                      part->columns() == std::min(kDepth, job.columns - start)),
            "a block of the Hessian's factor does not fit");
  }
}

class Rounder {
 public:
  Rounder(const Quantizer& kernels, const RoundingJob& job)
      : kernels_(kernels),
        job_(job),
        is_trellis_(job.book.map == CodeMap::kTrellis),
        strips_(is_trellis_ ? round_up(divide_up(job.rows, kLanes), kLanes) : divide_up(job.rows, kLanes)),
        // An odd number of vectors, so that one input of all strips does not fall into a few sets of the cache.
        stride_((job.columns | 1) * kLanes),
        weights_(strips_ * stride_),
        codes_(strips_ * stride_),
        ahead_(strips_ * kAheadStride),
        wanted_(strips_ * kLanes),
        rounded_(job.feedback ? static_cast<size_t>(strips_) * (job.columns / kDepth) * sizeof(ByteBlock) : 0),
        scales_(static_cast<size_t>(strips_) * divide_up(job.span, job.group)),
        order_(job.columns),
        places_(job.columns),
        costs_(job.feedback ? job.feedback->costs : std::vector<float>(job.columns, 1.f)) {
    std::iota(order_.begin(), order_.end(), 0);
    if (job.feedback) order_ = job.feedback->order;
    for (int at = 0; at < job.columns; ++at) places_[order_[at]] = at;
    for (int slot = 0; slot < strips_ * kLanes; ++slot) missing_.push_back(row_of(slot) < job.rows ? 0 : INFINITY);
  }

  void run() {
    for_strips(job_.weights, [&](int s, auto rows) { kernels_.fill_strip(rows, places_.data(), job_.columns, at(s)); });
    for (int start = 0; start < job_.columns; start += kDepth) round_block(start);
    for_strips(job_.codes, [&](int s, auto rows) {
      kernels_.empty_strip(codes_.data() + s * stride_, places_.data(), job_.columns, rows);
    });
  }

 private:
  static constexpr int kAheadStride = (kDepth + 1) * kLanes;

  // A slot is a lane of a strip. For a trellis, each 16 strips hold the 16 places of 16 rings.
  int row_of(int slot) const {
    if (!is_trellis_) return slot;
    return slot - slot % (kLanes * kLanes) + slot % kLanes * kLanes + job_.book.ring[slot / kLanes % kLanes];
  }

  template <class T, class Body>
  void for_strips(T* matrix, Body&& body) const {
    for (int s = 0; s < strips_; ++s) {
      T* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = row_of(s * kLanes + lane);
        rows[lane] = row < job_.rows ? matrix + static_cast<size_t>(row) * job_.columns : nullptr;
      }
      body(s, rows);
    }
  }

  // An input's weights until they are rounded, and then their errors.
  float* at(int strip, int input = 0) const { return weights_.data() + strip * stride_ + input * kLanes; }
  // What the errors so far add to an input of the current block.
  float* ahead(int strip, int input) const { return ahead_.data() + strip * kAheadStride + input % kDepth * kLanes; }
  const float* lower(int row, int column) const {
    return job_.feedback->lower.data() + static_cast<size_t>(row) * kDepth + column % kDepth;
  }

  // Errors reach later inputs in three steps: from earlier blocks in int8, then by runs, and then one by one.
  void round_block(int start) {
    const int stop = std::min(start + kDepth, job_.columns);
    ByteBlock* const rounded = reinterpret_cast<ByteBlock*>(rounded_.data());
    if (job_.feedback) std::fill_n(ahead_.data(), strips_ * kAheadStride, 0.f);
    if (const ByteMatrix* const above = job_.feedback ? job_.feedback->upper[start / kDepth].get() : nullptr) {
      const ByteBlocks errors = {rounded + (start - above->rows()) / kDepth * strips_, strips_, strips_};
      kernels_.multiply(above->panels(0), errors, above->rows() / kDepth, false, {ahead_.data(), kAheadStride});
    }
    for (int first = start; first < stop; first += job_.span) {
      const int last = std::min(first + job_.span, stop);
      for (int s = 0; job_.feedback && first > start && s < strips_; ++s) {
        for (int run = first; run < last; run += kRun) {
          kernels_.feed(lower(run, start), at(s, start), first - start, ahead(s, run));
        }
      }
      if (first % job_.span == 0) find_scales(first, std::min(job_.span, job_.columns - first));
      for (int run = first; run < last; run += kRun) {
        for (int s = 0; job_.feedback && s < strips_; ++s) {
          kernels_.feed(lower(run, first), at(s, first), run - first, ahead(s, run));
        }
        for (int input = run; input < std::min(run + kRun, last); ++input) round_input(run, input);
      }
    }
    for (int s = 0; job_.feedback && stop < job_.columns && s < strips_; ++s) {
      kernels_.round_block(at(s, start), kLanes, kDepth, rounded[start / kDepth * strips_ + s]);
    }
  }

  // The scales must fit the best unrounded weights, given the errors so far. A span of several blocks takes the
  // weights as they are.
  void find_scales(int first, int count) {
    const int span = order_[first] / job_.span, spans = divide_up(job_.columns, job_.span);
    std::vector<float> by_row(job_.finder ? static_cast<size_t>(strips_) * kLanes * count : 0);
    for (int s = 0; s < strips_; ++s) {
      alignas(64) float moves[kDepth * kLanes], moved[kDepth * kLanes];
      const float* targets = at(s, first);
      if (job_.feedback && first && job_.span <= kDepth) {
        kernels_.solve(lower(first, first), ahead(s, first), targets, count, moves, moved);
        targets = moved;
      }
      if (job_.finder) {
        for (int i = 0; i < count * kLanes; ++i) {
          by_row[(s * kLanes + i % kLanes) * count + order_[first + i / kLanes] % job_.span] = targets[i];
        }
        continue;
      }
      const float widening = job_.feedback ? job_.feedback->widening[first / job_.span] : 0;
      kernels_.find_scales(job_.book, job_.search, targets, &costs_[first], count, widening, scales_[s]);
      for (int lane = 0; lane < kLanes; ++lane) {
        const size_t row = row_of(s * kLanes + lane);
        if (row >= static_cast<size_t>(job_.rows)) continue;
        job_.scales[row * spans + span] = scales_[s].scale[lane];
        job_.zeros[row * spans + span] = scales_[s].zero[lane];
      }
    }
    if (job_.finder) ask_finder(span * job_.span, count, by_row.data());
  }

  void ask_finder(int column, int count, const float* targets) {
    const int groups = divide_up(count, job_.group);
    std::vector<float> scales(static_cast<size_t>(strips_) * kLanes * groups), offsets(scales.size());
    job_.finder(column, count, targets, scales.data(), offsets.data());
    for (int row = 0; row < strips_ * kLanes; ++row) {
      for (int group = 0; group < groups; ++group) {
        LaneScales& lanes = scales_[group * strips_ + row / kLanes];
        lanes.scale[row % kLanes] = scales[row * groups + group];
        lanes.offset[row % kLanes] = offsets[row * groups + group];
        lanes.zero[row % kLanes] = static_cast<float>(job_.book.bias);
      }
    }
  }

  void round_input(int run, int input) {
    Strips wanted = {at(0, input), stride_};
    if (job_.feedback) {
      wanted = {wanted_.data(), kLanes};
      kernels_.gather(lower(input, run), input - run, {at(0, run), stride_}, {ahead(0, input), kAheadStride}, strips_,
                      wanted.data);
    }
    const LaneScales* const scales = &scales_[order_[input] % job_.span / job_.group * strips_];
    const auto column = [&](int s) {
      return Column{{wanted.data + s * wanted.stride, wanted.stride},
                    {at(s, input), stride_},
                    scales + s,
                    codes_.data() + s * stride_ + input * kLanes};
    };
    if (!is_trellis_) return kernels_.round_column(job_.book, column(0), strips_);
    for (int s = 0; s < strips_; s += kLanes) kernels_.round_rings(job_.book, column(s), &missing_[s * kLanes]);
  }

  const Quantizer& kernels_;
  const RoundingJob& job_;
  const bool is_trellis_;
  const int strips_;
  const ptrdiff_t stride_;
  Scratch<float> weights_;
  Scratch<uint8_t> codes_;
  Scratch<float> ahead_, wanted_;
  Scratch<uint8_t> rounded_;        // The errors of the finished blocks, as [block][strip].
  std::vector<LaneScales> scales_;  // Of the current span, as [group][strip].
  std::vector<int32_t> order_, places_;
  std::vector<float> costs_, missing_;
};

}  // namespace

Codebook make_codebook(CodeMap map, Offset offset, Number scale, int bits, int bias, float largest_scale,
                       const std::vector<float>& values, int path_bit, const std::vector<int>& ring) {
  const bool is_trellis = map == CodeMap::kTrellis;
  require(bits >= 1 && bits <= (is_trellis ? 6 : 8) && values.size() == (is_trellis ? 4u : 1u) << bits,
          "each code needs a value, in a byte");
  Codebook book{};
  book.map = map;
  book.bits = bits;
  book.bias = bias;
  book.offset = offset;
  book.scale = scale;
  book.largest_scale = largest_scale;
  std::copy(values.begin(), values.end(), book.values);
  if (!is_trellis) {
    list_levels(book);
    return book;
  }
  std::iota(book.ring, book.ring + kLanes, 0);
  require(std::is_permutation(ring.begin(), ring.end(), book.ring, book.ring + kLanes), "a ring has each row once");
  require(path_bit >= 0 && path_bit < bits, "the path bit is not one of a code's");
  for (const float value : values) {
    require(value >= -64 && value < 64 && value == std::rint(value), "a trellis's values are integers of 7 bits");
  }
  std::copy(ring.begin(), ring.end(), book.ring);
  list_cells(book, path_bit);
  return book;
}

void round_rows(const Kernels& kernels, const RoundingJob& job) {
  check(kernels, job);
  Rounder(*kernels.quantizer, job).run();
}

}  // namespace nspeed
