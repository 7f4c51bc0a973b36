#include "collectives.h"

#include <algorithm>
#include <thread>

#include "check.h"

namespace nspeed {
namespace {

// Ranks that keep pace meet within these, and so never pay for a system call.
constexpr int kTestsBeforeYield = 64;

}  // namespace

Channel::Channel(const Mpi& mpi) : mpi_(mpi) {
  require(mpi.iallgatherv && mpi.test && mpi.rank >= 0 && mpi.rank < mpi.ranks, "there is no such rank");
  require(mpi.handle_bytes == sizeof(int) || mpi.handle_bytes == sizeof(void*), "this MPI's handles are unknown");
  ones_ = counts_ = starts_ = std::vector<int>(mpi.ranks, 1);
  votes_.resize(mpi.ranks);
}

void Channel::vote(bool ready) {
  const float veto = ready ? 0 : 1;
  vetoed_ = false;
  all_gather(&veto, ones_, 1, votes_.data());
  vetoed_ = std::count(votes_.begin(), votes_.end(), 1.f) > 0;
}

void Channel::all_gather(const float* own, const std::vector<int>& widths, int rows, float* all) {
  if (vetoed_) return;
  for (int rank = 0, start = 0; rank < mpi_.ranks; start += counts_[rank++]) {
    starts_[rank] = start;
    counts_[rank] = rows * widths[rank];
  }
  bytes_sent_ += sizeof(float) * counts_[mpi_.rank] * (mpi_.ranks - 1);
  mpi_.handle_bytes == sizeof(int) ? exchange<int>(own, all) : exchange<uintptr_t>(own, all);
}

// MPICH's blocking call never yields, so it would cost a time slice whenever the awaited rank needs this core.
template <class Handle>
void Channel::exchange(const float* own, float* all) const {
  using Start = int (*)(const void*, int, Handle, void*, const int*, const int*, Handle, Handle, Handle*);
  using Test = int (*)(Handle*, int*, void*);
  const auto type = static_cast<Handle>(mpi_.float_type), comm = static_cast<Handle>(mpi_.comm);
  Handle request = {};
  reinterpret_cast<Start>(mpi_.iallgatherv)(own, counts_[mpi_.rank], type, all, counts_.data(), starts_.data(), type,
                                            comm, &request);
  uint64_t status[8];  // Twice the largest MPI_Status.
  for (int done = 0, tests = 0; !done; tests = std::min(tests + 1, kTestsBeforeYield)) {
    if (tests == kTestsBeforeYield) std::this_thread::yield();
    reinterpret_cast<Test>(mpi_.test)(&request, &done, status);
  }
}

}  // namespace nspeed
