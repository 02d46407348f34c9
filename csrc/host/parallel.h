#pragma once

#include <omp.h>
#include <pthread.h>

#include <cstdint>

namespace hwsafe::host {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
inline bool forked = false;
inline const bool kSeesForks = pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;

// Calls `work(worker, workers)` on each of torch's threads, whose OpenMP pool this module shares,
// or on this thread alone if the job moves too few bytes to be worth waking them.
template <class Work>
void on_each_thread(std::int64_t bytes, Work work) {
  if (bytes < 128 << 10 || forked || !kSeesForks) return work(0, 1);
#pragma omp parallel
  work(omp_get_thread_num(), omp_get_num_threads());
}

// Calls `work(first, end)` for equal parts of [0, count).
template <class Work>
void parallel_for(std::int64_t count, std::int64_t bytes, Work work) {
  on_each_thread(bytes, [&](int worker, int workers) {
    work(count * worker / workers, count * (worker + 1) / workers);
  });
}

}  // namespace hwsafe::host
