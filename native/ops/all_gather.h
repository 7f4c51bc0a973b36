// The all-gather ops of tensor parallelism, through which the ranks exchange values.
#pragma once

#include <memory>

#include "collectives.h"
#include "ops/op.h"

namespace nspeed {

// A value of which each rank computes a run of columns. A rank whose width is 0 gives nothing.
class Division {
 public:
  Division(std::shared_ptr<Channel> channel, std::vector<int> widths);

  int own_width() const { return widths_[channel_->rank()]; }
  int width() const { return width_; }
  // The floats of `all`, below. It throws if MPI cannot count them.
  size_t floats(int rows) const;

  // `own` is [rows][own_width], and `all` becomes [rank][rows][that rank's width].
  void exchange(const float* own, int rows, float* all) const { channel_->all_gather(own, widths_, rows, all); }
  void read_row(const float* all, int rows, int row, float* out) const;

 private:
  std::shared_ptr<Channel> channel_;
  std::vector<int> widths_;
  int width_ = 0;
};

// The first op of a program that has any of the others.
std::unique_ptr<Op> make_vote(std::shared_ptr<Channel> channel);

// out = every rank's x, side by side
std::unique_ptr<Op> make_gather(View x, Division division, View out);

// Like `make_embed` by token, where rank r holds the table's rows from borders[r] up to borders[r + 1].
std::unique_ptr<Op> make_split_embed(const Weight& table, std::shared_ptr<Channel> channel, std::vector<int> borders,
                                     View out, float factor, bool ids_only);

}  // namespace nspeed
