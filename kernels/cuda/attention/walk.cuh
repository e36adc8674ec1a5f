// Which rows meet which: the one place that knows about segments, parents, causality and windows.
#ifndef QLC_KERNELS_CUDA_ATTENTION_WALK_CUH
#define QLC_KERNELS_CUDA_ATTENTION_WALK_CUH

#include "kernels/cuda/attention/problem.cuh"

namespace attention {

__device__ inline const Segment &segment_at(const Problem &problem, int index) {
    return *reinterpret_cast<const Segment *>(element_at<int32_t>(problem.segments, index, 0));
}

struct Span {
    int start, end;
};

__device__ inline Span rows_of(const Segment &segment, Side side) {
    return side == QUERIES ? Span{segment.query_start, segment.query_start + segment.query_length}
                           : Span{segment.key_start, segment.key_start + segment.key_length};
}

// The keys of a segment's ancestors, from `ancestor` down. That is -1 for all, and the segment itself for
// none.
__device__ inline int inherited_keys(const Problem &problem, int index, int ancestor) {
    int keys = 0;
#pragma unroll 1
    while (index != ancestor && (index = segment_at(problem, index).parent) >= 0)
        keys += segment_at(problem, index).key_length;
    return keys;
}

// The number of a row of k among its segment's keys, which begin with the ancestors'.
__device__ inline int key_number(const Problem &problem, int index, int row) {
    return row - segment_at(problem, index).key_start + inherited_keys(problem, index, -1);
}

// A tile meets its own segment, then its ancestors if it holds queries or its descendants if it holds keys.
// Gives the segment that follows `link` in that chain, or -1.
__device__ inline int link_after(const Problem &problem, Side side, const Tile &tile, int link) {
    if (side == QUERIES)
        return segment_at(problem, link).parent;
    bool descends = link + 1 < problem.segments.rows && segment_at(problem, link + 1).parent >= tile.segment;
    return descends ? link + 1 : -1;
}

// The rows of one segment that a tile meets. The tile's row i meets row r if low <= r - i < high.
struct Band {
    Span rows;
    int low, high;

    __device__ int steps(int step_rows) const {
        return (max(rows.end - rows.start, 0) + step_rows - 1) / step_rows;
    }
};

__device__ inline Band band_of(const Problem &problem, Side side, const Tile &tile, int link, int step_rows) {
    int asking = side == QUERIES ? tile.segment : link, asked = side == QUERIES ? link : tile.segment;
    // A query is (its row - a key's row + shift) positions after that key.
    int shift = inherited_keys(problem, asking, asked);
    const Segment &queries = segment_at(problem, asking), &keys = segment_at(problem, asked);
    shift += keys.key_start + queries.key_length - queries.query_length - queries.query_start;
    int low = side == QUERIES ? tile.start + shift + 1 - problem.window : tile.start - shift;
    int high = low + problem.window;
    Span rows = rows_of(segment_at(problem, link), opposite(side));
    // All tiles of keys cut a segment's queries at the same rows, so that they can add up their shares of dq.
    unsigned skipped = max(low - rows.start, 0);
    rows.start += side == KEYS ? skipped - skipped % step_rows : skipped;
    return {{rows.start, min(rows.end, tile.rows - 1 + high)}, low, high};
}

// Of one step's scores, [tile rows, step rows]: (i, j) counts if j < columns and low <= j - i < high.
struct alignas(16) Mask {
    int columns, low, high;

    __device__ Span visible_columns(int row) const {
        return {row + low, min(row + high, columns)};
    }
    __device__ bool shows(int row, int column) const {
        Span visible = visible_columns(row);
        return column >= visible.start && column < visible.end;
    }
    __device__ bool shows_all(int first_row, int rows, int step_rows) const {
        return visible_columns(first_row + rows - 1).start <= 0 &&
               visible_columns(first_row).end >= step_rows;
    }
    __device__ bool hides_all(int first_row, int rows) const {
        return visible_columns(first_row).start >= columns || visible_columns(first_row + rows - 1).end <= 0;
    }
};

// Up to step_rows rows of one head of the other side; mask.columns says how many.
struct Step {
    int segment, start, head;
    Mask mask;
};

struct Job {
    Tile tile;
    int head;
    int steps; // 0 for keys that a window hides from every query
};

// Gives false past the last job.
template <Side SIDE> __device__ bool find_job(const Problem &problem, unsigned index, Job &job) {
    const Operands &own = problem.sides[SIDE];
    unsigned count = own.list->count, section_jobs = count * own.section_heads;
    if (index >= count * own.heads)
        return false;
    unsigned place = index % section_jobs, first = place / own.section_heads & -own.run_tiles;
    unsigned run = min(own.run_tiles, count - first);
    place -= first * own.section_heads;
    job.tile = own.list->tiles()[first + place % run];
    job.head = index / section_jobs * own.section_heads + place / run;
    job.steps = job.tile.steps * (SIDE == KEYS ? problem.group : 1);
    return true;
}

// A job's steps. Each band goes from its last rows to its first, so that the key tiles of a segment read the
// same queries at about the same time.
template <Side SIDE> class Walk {
  public:
    __device__ Walk(const Problem &problem, const Job &job, int step_rows)
        : problem(problem), step_rows(step_rows), tile(job.tile), link(job.tile.segment),
          first_head(SIDE == KEYS ? job.head * problem.group : job.head / problem.group) {}

    // To be called at most job.steps times.
    __device__ Step next() {
        if (SIDE == QUERIES || member == 0) {
            start -= step_rows;
            while (start < band.rows.start)
                enter_band();
            member = SIDE == KEYS ? problem.group : 1;
        }
        member--;
        Mask mask = {min(band.rows.end - start, step_rows), band.low - start, band.high - start};
        return {segment, start, first_head + member, mask};
    }

  private:
    __device__ void enter_band() {
        band = band_of(problem, SIDE, tile, link, step_rows);
        start = band.rows.start + (band.steps(step_rows) - 1) * step_rows;
        segment = link;
        link = link_after(problem, SIDE, tile, link);
    }

    const Problem &problem;
    const int step_rows;
    Tile tile;
    int link, first_head;
    Band band = {};
    int segment = 0, start = 0;
    int member = 0; // of the group of query heads
};

} // namespace attention

#endif
