// Where a paged cache holds each sequence's keys. A cache is a RowTensor whose batch is the page.
#pragma once

#include "attention/mod_math.cuh"

namespace ext {

struct CacheSlot {
  static constexpr int kNoPage = -1;  // reads as zeros

  int page, row;
};

template <class Entry>
struct PageTable {
  const Entry* data;  // [sequences, width]; its contents are not trusted
  i64 row_stride, column_stride;
  u32 page_size, pages;

  // An entry that may still be on its way from memory.
  struct LookUp {
    Entry page;
    int row;
  };

  // Keys outside [begin, end) have no slot, and their entries are not read.
  EXT_DEVICE LookUp look_up(int sequence, int key, int begin, int end) const {
    if (key < begin || key >= end) return {CacheSlot::kNoPage, 0};
    return {read(data + sequence * row_stride + key / page_size * column_stride),
            int(key % page_size)};
  }

  EXT_DEVICE CacheSlot checked(LookUp found) const {
    return {found.page < 0 || found.page >= pages ? CacheSlot::kNoPage : int(found.page),
            found.row};
  }

  EXT_DEVICE CacheSlot find(int sequence, int key, int begin, int end) const {
    return checked(look_up(sequence, key, begin, end));
  }
};

}  // namespace ext
