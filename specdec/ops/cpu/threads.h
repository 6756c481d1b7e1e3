// Shares numbered units of work between the calling thread and XLA's thread pool.
// Like kernels.h, this file defines no function that two instruction sets could share.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specdec {

struct Pool {
  int threads;
  void* handle;
  void (*schedule)(void* handle, void (*task)(void*), void* argument);
};

struct Range {
  int64_t begin, end;
};

// One thread's part in a job.
struct Share;

// Takes units that no thread has taken yet; none once they have run out.
Range claim(Share&);

// Claims and does units until they run out. It may claim before it has finished those it holds.
using Worker = void (*)(const void* context, Share&);

// Returns when all units are done. The caller works too and waits only for units that a running
// thread has claimed, so a busy pool costs time but cannot block it. `cost` is the job's size in
// bytes read or the like: a small job is not worth sharing.
void run_job(Pool&, int64_t units, int64_t cost, Worker, const void* context);

// Memory that belongs to this thread, aligned to a cache line, until it asks for that use again.
enum class Use { kJob, kWorker };
char* scratch(Use, size_t bytes);

namespace {

template <typename Work>
void share_out(Pool& pool, int64_t units, int64_t cost, const Work& work) {
  Worker worker = [](const void* context, Share& share) {
    (*static_cast<const Work*>(context))(share);
  };
  run_job(pool, units, cost, worker, &work);
}

template <typename Body>
void parallel_for(Pool& pool, int64_t units, int64_t cost, const Body& body) {
  share_out(pool, units, cost, [&](Share& share) {
    for (Range range = claim(share); range.begin < range.end; range = claim(share)) {
      for (int64_t unit = range.begin; unit < range.end; ++unit) body(unit);
    }
  });
}

}  // namespace
}  // namespace specdec
