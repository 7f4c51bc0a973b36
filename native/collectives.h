// The all-gather of tensor parallelism. MPI comes as function pointers, so nothing links against it.
#pragma once

#include <cstdint>
#include <vector>

namespace nspeed {

struct Mpi {
  uintptr_t iallgatherv, test;  // The addresses of MPI_Iallgatherv and MPI_Test.
  uintptr_t comm, float_type;   // The communicator's errors must be fatal.
  int handle_bytes;             // Handles are ints in MPICH, and pointers in Open MPI.
  int rank, ranks;
};

// For one thread at a time, which may be any.
class Channel {
 public:
  explicit Channel(const Mpi& mpi);

  int rank() const { return mpi_.rank; }
  int ranks() const { return mpi_.ranks; }
  // To all other ranks together, so far.
  uint64_t bytes_sent() const { return bytes_sent_; }

  // Every step begins with a vote. If a rank cannot run it, the others go through it without waiting for anyone.
  void vote(bool ready);
  bool vetoed() const { return vetoed_; }

  // Rank r gives rows * widths[r] floats, and each rank gets them all, in the order of the ranks.
  void all_gather(const float* own, const std::vector<int>& widths, int rows, float* all);

 private:
  template <class Handle>
  void exchange(const float* own, float* all) const;

  Mpi mpi_;
  std::vector<int> ones_, counts_, starts_;
  std::vector<float> votes_;
  bool vetoed_ = false;
  uint64_t bytes_sent_ = 0;
};

}  // namespace nspeed
