// Finds a row's entries in a KV cache. Each file that includes this gets its own copy.
#pragma once

#include "kernels.h"

namespace specdec {
namespace {

// Where entry `index` of row `b` lies among a head's stored entries. It is always in range.
inline int64_t place_of(const Storage& storage, int64_t b, int64_t index) {
  if (!storage.table) return index < storage.stored ? index : index % storage.stored;
  const int64_t column = index / kPage;
  if (column >= storage.table_width) return 0;
  const int64_t page = storage.table[b * storage.table_width + column];
  return (page > 0 && (page + 1) * kPage <= storage.stored ? page * kPage : 0) + index % kPage;
}

// How many of the `count` entries from `index` on lie one after another.
inline int64_t run_of(const Storage& storage, int64_t b, int64_t index, int64_t count) {
  const int64_t first = place_of(storage, b, index);
  int64_t run = storage.table ? kPage - index % kPage : storage.stored - first;
  while (storage.table && run < count && place_of(storage, b, index + run) == first + run) {
    run += kPage;
  }
  return run < count ? run : count;
}

}  // namespace
}  // namespace specdec
