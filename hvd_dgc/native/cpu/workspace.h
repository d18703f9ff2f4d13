// The CPU kernels' scratch memory.
#pragma once

#include "sweep.h"

namespace dgc::cpu {

// What one tile contributes to sums over its tensor. Adding these in order keeps the result the
// same for any number of threads.
struct Partial {
  float sketch[DGC_BUCKETS];
  double weight_squares, squares;
  int64_t finalists;  // that the main pass caught, or -1 if they did not fit
};

struct RowSpace {
  Partial* partials;
  uint32_t* chosen;  // the selected indices
  void* peaks;
  uint32_t* groups;     // those with the highest peaks
  uint32_t* finalists;  // the indices that may be among the k largest
  void* values;         // of the finalists, and later of the chosen on the way to being rounded
  int64_t guess;        // a key a little below the cut, if all goes as in the last step
  double trust;
};

inline bool selects_by_peaks(const dgc_row& row) {
  return selects(row) && row.k * kGroup <= row.size * 2 / 3;
}

// Taking a few more groups than k ends the search among the peaks several passes sooner.
inline int64_t spare_groups(const dgc_row& row) { return row.k / 4; }

// The room for the finalists of the tiles before `tile`. It is enough for all but gradients whose
// large values crowd into a few groups.
inline int64_t finalist_room(const dgc_row& row, int64_t tile) {
  if (!selects_by_peaks(row)) return 0;
  int64_t whole = most(row.size / 40, 3 * row.k);
  return whole * least(tile * DGC_TILE, row.size) / row.size + tile * 2 * kGroup;
}

inline int64_t finalist_room(const dgc_row& row) { return finalist_room(row, tiles_of(row)); }

inline int64_t state_bytes(const dgc_row& row) { return row.dtype == DGC_FLOAT64 ? 8 : 4; }

struct Workspace {
  std::vector<RowSpace> rows;
  int64_t bytes;

  Workspace(const dgc_layout& layout, void* scratch) : rows(layout.rows) {
    Arena arena(scratch);
    for (int64_t i = 0; i < layout.rows; ++i) {
      const dgc_row& row = rows_of(&layout)[i];
      rows[i].partials = arena.take<Partial>(tiles_of(row));
      if (!selects(row)) continue;
      rows[i].chosen = arena.take<uint32_t>(row.k);
      rows[i].values = arena.take(most(finalist_room(row), row.k) * state_bytes(row));
      if (!selects_by_peaks(row)) continue;
      rows[i].peaks = arena.take(ceil_div(row.size, kGroup) * state_bytes(row));
      rows[i].groups = arena.take<uint32_t>(row.k + spare_groups(row));
      rows[i].finalists = arena.take<uint32_t>(finalist_room(row));
    }
    bytes = arena.used();
  }
};

inline double total(const dgc_row& row, const RowSpace& space, double Partial::*field) {
  double sum = 0;
  for (int64_t tile = 0; tile < tiles_of(row); ++tile) sum += space.partials[tile].*field;
  return sum;
}

inline double gradient_squares(const dgc_call& call, const Workspace& workspace) {
  for_tiles(call, [&](int64_t index, int64_t tile) {
    with_tensor(call, index, [&](auto tensor) {
      Stream gradient(tensor.gradient);
      Lanes<double> squares;
      for_groups(tensor.row, tile, [&](int64_t first, int count) {
        auto* g = gradient.in(first);
        for (int j = 0; j < count; ++j) squares.at[j] += double(widen(g[j])) * widen(g[j]);
      });
      workspace.rows[index].partials[tile].squares = squares.total();
    });
  });
  double squares = 0;
  for (int64_t i = 0; i < call.layout->rows; ++i)
    squares += total(rows_of(call.layout)[i], workspace.rows[i], &Partial::squares);
  return squares;
}

// The factor on all gradients. Clipping costs one more read of them.
inline double measure_gain(const dgc_call& call, const Workspace& workspace, double spread) {
  return gradient_gain(call, spread, call.clip_norm ? gradient_squares(call, workspace) : 0);
}

}  // namespace dgc::cpu
