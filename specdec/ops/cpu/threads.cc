#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif
#if defined(__linux__)
#include <sched.h>
#endif

namespace specdec {
namespace {

// A helper waits this long for the next job: waking a thread costs more than a small kernel does.
constexpr std::chrono::microseconds kLinger{100};
constexpr int64_t kCostPerThread = 32 << 10;
constexpr int kSpinsBeforeYield = 2000;

// Where one caller at a time posts jobs. Boards are static, since helpers outlive the calls.
struct Board {
  alignas(64) std::atomic<int64_t> unclaimed{0};
  std::atomic<int> threads{1};
  // A helper reads these only while it holds a claim, which keeps the job from ending.
  int64_t units = 0;
  Worker worker = nullptr;
  const void* context = nullptr;
  alignas(64) std::atomic<int64_t> done{0};
  alignas(64) std::atomic<bool> taken{false};
  std::atomic<int> helpers{0};  // Running, or still in the pool's queue.
};

Board boards[16];

// Flushes denormals as XLA does, so that a result does not depend on which thread computed it.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) {
    if (~saved_ & kBits) write(saved_ | kBits);
  }
  ~FlushDenormals() {
    if (~saved_ & kBits) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kBits = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kBits = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_;
};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int usable_cores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// limits.py sets this under a quota. XLA reads it too, but may have started before that.
int allowed_threads() {
  const char* text = std::getenv("PJRT_NPROC");
  const int asked = text ? std::atoi(text) : 0;
  return asked > 0 ? std::min(asked, usable_cores()) : usable_cores();
}

// Claims shrink as the job nears its end, so that the threads finish together.
Range claim_from(Board& board) {
  int64_t left = board.unclaimed.load(std::memory_order_relaxed);
  while (left > 0) {
    const int64_t parts = 2 * board.threads.load(std::memory_order_relaxed);
    const int64_t size = (left + parts - 1) / parts;
    if (board.unclaimed.compare_exchange_weak(left, left - size, std::memory_order_acquire)) {
      return {board.units - left, board.units - left + size};
    }
  }
  return {0, 0};
}

Board* take_board() {
  for (Board& board : boards) {
    if (!board.taken.exchange(true, std::memory_order_acquire)) return &board;
  }
  return nullptr;
}

}  // namespace

struct Share {
  Board* board;  // Null when the caller works alone.
  Range first;
  int64_t claimed = 0;
};

Range claim(Share& share) {
  Range range{0, 0};
  if (share.claimed == 0) {
    range = share.first;
  } else if (share.board) {
    range = claim_from(*share.board);
  }
  share.claimed += range.end - range.begin;
  return range;
}

namespace {

bool take_part(Board& board) {
  Share share{&board, claim_from(board)};
  if (share.first.begin == share.first.end) return false;
  board.worker(board.context, share);
  board.done.fetch_add(share.claimed, std::memory_order_release);
  return true;
}

void help(void* argument) {
  using Clock = std::chrono::steady_clock;
  Board& board = *static_cast<Board*>(argument);
  FlushDenormals flush;
  for (auto deadline = Clock::now() + kLinger; Clock::now() < deadline;) {
    if (take_part(board)) deadline = Clock::now() + kLinger;
    relax();
  }
  board.helpers.fetch_sub(1, std::memory_order_relaxed);
}

}  // namespace

void run_job(Pool& pool, int64_t units, int64_t cost, Worker worker, const void* context) {
  if (units <= 0) return;
  static const int cores = allowed_threads();
  FlushDenormals flush;
  const int threads = std::min<int64_t>({pool.threads, cores, units, cost / kCostPerThread});
  Board* board = threads > 1 ? take_board() : nullptr;
  if (!board) {
    Share share{nullptr, {0, units}};
    worker(context, share);
    return;
  }
  board->units = units;
  board->worker = worker;
  board->context = context;
  board->threads.store(threads, std::memory_order_relaxed);
  board->done.store(0, std::memory_order_relaxed);
  board->unclaimed.store(units, std::memory_order_release);
  for (int i = board->helpers.load(std::memory_order_relaxed); i < threads - 1; ++i) {
    board->helpers.fetch_add(1, std::memory_order_relaxed);
    pool.schedule(pool.handle, help, board);
  }
  take_part(*board);
  for (int64_t spins = 0; board->done.load(std::memory_order_acquire) < units; ++spins) {
    // After a long wait, the helper has probably lost its core.
    spins < kSpinsBeforeYield ? relax() : std::this_thread::yield();
  }
  board->taken.store(false, std::memory_order_release);
}

char* scratch(Use use, size_t bytes) {
  thread_local std::vector<char> buffers[2];
  std::vector<char>& buffer = buffers[static_cast<int>(use)];
  if (buffer.size() < bytes + 64) buffer = std::vector<char>(bytes + bytes / 4 + 64);
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % 64;
}

}  // namespace specdec
