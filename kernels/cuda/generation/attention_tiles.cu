// decode_attention on tensor cores. The 16 rows of a fragment are the query heads of one key head, for as
// many neighbouring sequences as fit, so a run that they share is read once. Their runs are cut into tiles of
// 16 keys; a block takes one split of those, and each warp streams its share through a ring of its own.
#include <float.h>

#include "kernels/cuda/generation/attention.cuh"
#include "kernels/cuda/generation/copies.cuh"
#include "kernels/cuda/generation/overlap.cuh"

namespace generation {
namespace {

constexpr int ROWS = FRAGMENT_ROWS, KEYS = 16, STAGES = 2, MAX_WARPS = 4, MERGE_THREADS = 128;
constexpr int BLOCKS_PER_PROCESSOR = 2, SHARED_SPLITS = 4;
constexpr int LATEST = -1; // the tile whose key m is member m's k, which no cache has yet

template <class T> struct Division {
    Attention<T> op;
    Partials partials;        // an out for each split, and then an lse for each
    int members, member_rows; // of a fragment
    int key_heads, head_chunks, column_chunks, splits;

    DEVICE float *partial_lse(int split) const {
        return (float *)(partials.halves + 2 * splits * partials.packs) +
               split * (int)op.q.rows * key_heads * op.group;
    }
};

struct KeyTile {
    int start, count;
    unsigned members; // that see it
};

// Lane m has member m's prompt, and lane 16 + m its own run. Of equal runs the first stands for all.
class RunList {
  public:
    DEVICE RunList(Runs runs, bool without_latest) {
        bool own = threadIdx.x % WARP >= ROWS;
        start = own ? runs.own_start : runs.prompt_start;
        length = own ? max(runs.own_length - without_latest, 0) : runs.prompt_length;
        members =
            __match_any_sync(ALL_LANES, (unsigned long long)start << 32 | length) >> own * ROWS & 0xFFFF;
        tiles = end = __ffs(members) - 1 == threadIdx.x % ROWS ? (length + KEYS - 1) / KEYS : 0;
        UNROLLED for (int distance = 1; distance < WARP; distance *= 2) {
            int earlier = __shfl_up_sync(ALL_LANES, end, distance);
            end += threadIdx.x % WARP >= distance ? earlier : 0;
        }
    }

    DEVICE int count() const {
        return __shfl_sync(ALL_LANES, end, WARP - 1);
    }

    DEVICE KeyTile tile(int number) const {
        int holder = __popc(__ballot_sync(ALL_LANES, end <= number)), skipped = (number - end + tiles) * KEYS;
        return {__shfl_sync(ALL_LANES, start + skipped, holder),
                __shfl_sync(ALL_LANES, min(length - skipped, KEYS), holder),
                __shfl_sync(ALL_LANES, members, holder)};
    }

  private:
    int start, length, tiles, end;
    unsigned members;
};

// A head is padded to WIDTH. The widest need more registers than there are, so a block sums only COLUMNS.
template <class T, int WIDTH> class Block {
  public:
    static constexpr int COLUMNS = WIDTH < 256 ? WIDTH : 256;
    using Keys = SharedTile<KEYS, WIDTH>;
    using Values = SharedTile<KEYS, COLUMNS>;
    static constexpr int STAGE_BYTES = Keys::BYTES + Values::BYTES, RING_BYTES = STAGES * STAGE_BYTES;

    DEVICE Block(const Division<T> &division, uint32_t shared)
        : division(division), op(division.op), queries{shared} {
        int number = blockIdx.x;
        first_column = number % division.column_chunks * COLUMNS, number /= division.column_chunks;
        first_head = number % division.head_chunks * ROWS, number /= division.head_chunks;
        key_head = number % division.key_heads,
        first_sequence = number / division.key_heads * division.members;
    }

    DEVICE void run() {
        int member = threadIdx.x % ROWS, warps = blockDim.x / WARP;
        bool fresh = op.k.columns > 0;
        await_earlier();
        admit_next(); // no sooner, which Launch::follows_decoding relies on
        Runs runs = is_member(member) ? op.runs_of(first_sequence + member) : Runs{};
        RunList list(runs, fresh);
        unsigned active = __ballot_sync(ALL_LANES, runs.own_length > 0);
        int tiles = list.count() + fresh, share = (tiles + division.splits - 1) / division.splits;
        int first = blockIdx.y * share - fresh + warp(), end = min((blockIdx.y + 1) * share, tiles) - fresh;
        ROLLED for (int slot = 0; slot < STAGES; slot++) load(list, first + slot * warps, end, slot);
        load_queries();
        if (fresh && blockIdx.y == 0)
            load_latest(runs.own_start + runs.own_length - 1);
        __syncthreads();
        for (int number = first, slot = 0; number < end; number += warps, slot = (slot + 1) % STAGES) {
            KeyTile tile = list.tile(max(number, 0));
            unsigned visible[2];
            UNROLLED for (int half = 0; half < 2; half++) {
                unsigned own = 1u << fragment_row(half) / division.member_rows;
                visible[half] = number == LATEST     ? own & active
                                : tile.members & own ? (1u << tile.count) - 1
                                                     : 0;
            }
            await_copies<STAGES - 1>();
            __syncwarp();
            attend(slot, visible);
            __syncwarp();
            load(list, number + STAGES * warps, end, slot);
        }
        store();
    }

  private:
    static constexpr int SUM_STRIDE =
        COLUMNS + 8; // a row of sums is followed by its largest score and its total
    static_assert(ROWS * SUM_STRIDE * 4 <= RING_BYTES);

    static DEVICE int warp() {
        return threadIdx.x / WARP;
    }

    DEVICE bool is_member(int member) const {
        return member < division.members && first_sequence + member < op.q.rows;
    }

    // Calls visit(sequence, head) if the fragment's row stands for one.
    template <class Visit> DEVICE void with_query(int row, Visit visit) const {
        int member = row / division.member_rows, within = first_head + row % division.member_rows;
        if (is_member(member) && within < op.group)
            visit(first_sequence + member, key_head * op.group + within);
    }

    DEVICE uint32_t stage_of(int of_warp, int slot) const {
        return queries.address + Keys::BYTES + of_warp * RING_BYTES + slot * STAGE_BYTES;
    }

    template <int TILE_COLUMNS>
    DEVICE void load_rows(SharedTile<KEYS, TILE_COLUMNS> target, const View<T> &cache, KeyTile tile,
                          int left) const {
        int row = threadIdx.x % WARP / 8, column = threadIdx.x % 8 * CHUNK_COLUMNS;
        const T *source = &cache.at(tile.start + row, key_head * op.head_size + left + column);
        UNROLLED for (int down = 0; down < KEYS; down += WARP / 8) {
            UNROLLED for (int across = 0; across < TILE_COLUMNS; across += PANEL_COLUMNS) {
                start_copy(target.address + target.offset(row + down, column + across),
                           source + down * cache.stride + across,
                           row + down < tile.count && left + column + across < op.head_size);
            }
        }
    }

    DEVICE void load(const RunList &list, int number, int end, int slot) const {
        if (number != LATEST && number < end) {
            KeyTile tile = list.tile(number);
            load_rows(Keys{stage_of(warp(), slot)}, op.k_cache, tile, 0);
            load_rows(Values{stage_of(warp(), slot) + Keys::BYTES}, op.v_cache, tile, first_column);
        }
        commit_copies();
    }

    // The pack at `column` of a head of q or k.
    DEVICE Pack<T> rotated(const View<T> &x, int sequence, int head, int column) const {
        int n = (int)op.table.columns / 2, angle = column < n ? column : column - n;
        const T *values = &x.at(sequence, head * op.head_size);
        if (column >= 2 * n)
            return (const Pack<T> &)values[column];
        Pack<T> own = (const Pack<T> &)values[column],
                other = (const Pack<T> &)values[column < n ? column + n : angle];
        const float *angles = &op.table.at(sequence, angle);
        Pack<float> cosines = (const Pack<float> &)angles[0], sines = (const Pack<float> &)angles[n];
        return Pack<T>::rounded(
            floats_of([&](int i) { return op.turned(own[i], other[i], cosines[i], sines[i], column < n); }));
    }

    DEVICE void load_queries() const {
        ROLLED for (int i = threadIdx.x * PACK; i < ROWS * WIDTH; i += blockDim.x * PACK) {
            Pack<T> pack = {};
            if (i % WIDTH < op.head_size)
                with_query(i / WIDTH,
                           [&](int sequence, int head) { pack = rotated(op.q, sequence, head, i % WIDTH); });
            shared_at<Pack<T>>(queries.address + Keys::offset(i / WIDTH, i % WIDTH)) = pack;
        }
    }

    // Into the first warp's first slot, and the caches. Lane m is given member m's row of those, or -1.
    DEVICE void load_latest(int rows) const {
        ROLLED for (int i = threadIdx.x * PACK; i < KEYS * WIDTH; i += blockDim.x * PACK) {
            int member = i / WIDTH, column = i % WIDTH, row = __shfl_sync(ALL_LANES, rows, member);
            int place = key_head * op.head_size + column;
            Pack<T> k = {}, v = {};
            if (row >= 0 && column < op.head_size) {
                v = (const Pack<T> &)op.v.at(first_sequence + member, place);
                k = rotated(op.k, first_sequence + member, key_head, column);
                if (first_head == 0 && first_column == 0)
                    (Pack<T> &)op.k_cache.at(row, place) = k, (Pack<T> &)op.v_cache.at(row, place) = v;
            }
            shared_at<Pack<T>>(stage_of(0, 0) + Keys::offset(member, column)) = k;
            if (column >= first_column && column < first_column + COLUMNS)
                shared_at<Pack<T>>(stage_of(0, 0) + Keys::BYTES +
                                   Values::offset(member, column - first_column)) = v;
        }
    }

    DEVICE void attend(int slot, const unsigned (&visible)[2]) {
        Fragment<KEYS> scores = {};
        dot_rows<T, 1>(&scores, queries, 0, Keys{stage_of(warp(), slot)});
        if (op.cap > 0)
            scores.for_each(
                [&](float &score, int, int) { score = tanhf(score * __fdividef(op.scale, op.cap)); });
        float factor = op.cap > 0 ? op.cap : op.scale;
        float raised[2] = {largest[0], largest[1]}, fades[2];
        scores.for_each([&](float &score, int half, int key) {
            score = visible[half] >> (key + lane_column()) & 1 ? factor * score : -INFINITY;
            raised[half] = fmaxf(raised[half], score);
        });
        UNROLLED for (int half = 0; half < 2; half++) {
            raised[half] = quad_reduce(raised[half], Maximum());
            fades[half] = __expf(largest[half] - raised[half]);
            largest[half] = raised[half], totals[half] *= fades[half];
        }
        scores.for_each(
            [&](float &score, int half, int) { totals[half] += score = __expf(score - largest[half]); });
        sums.for_each([&](float &sum, int half, int) { sum *= fades[half]; });
        add_weighted_rows<T, 1>(&sums, &scores, Values{stage_of(warp(), slot) + Keys::BYTES}, 0);
    }

    DEVICE float &left_by(int of_warp, int row, int column) const {
        return shared_at<float>(stage_of(of_warp, 0) + (row * SUM_STRIDE + column) * 4);
    }

    DEVICE void store_pack(int row, int column, int sequence, int head) const {
        float top = -FLT_MAX, total = 0;
        Floats sum = {};
        ROLLED for (int w = 0; w < blockDim.x / WARP; w++) top = fmaxf(top, left_by(w, row, COLUMNS));
        ROLLED for (int w = 0; w < blockDim.x / WARP; w++) {
            float weight = __expf(left_by(w, row, COLUMNS) - top);
            Pack<float> terms = (Pack<float> &)left_by(w, row, column);
            total += weight * left_by(w, row, COLUMNS + 1);
            sum = floats_of([&](int i) { return sum[i] + weight * terms[i]; });
        }
        float factor = total == 0 ? 0 : __fdividef(1, total), lse = top + __logf(total);
        sum = floats_of([&](int i) { return sum[i] * factor; });
        int place = head * op.head_size + first_column + column;
        bool leads = first_column + column == 0;
        if (division.splits > 1) {
            division.partials.store(blockIdx.y, (sequence * (int)op.q.columns + place) / PACK, sum);
            if (leads)
                division.partial_lse(blockIdx.y)[(int64_t)sequence * division.key_heads * op.group + head] =
                    lse;
            return;
        }
        (Pack<T> &)op.out.at(sequence, place) = Pack<T>::rounded(sum);
        if (leads && op.lse.columns)
            op.lse.at(sequence, head) = total == 0 ? 0 : lse;
    }

    // Each warp leaves its sums in its ring, and the block joins them.
    DEVICE void store() {
        sums.for_each([&](float sum, int half, int column) {
            left_by(warp(), fragment_row(half), column + lane_column()) = sum;
        });
        UNROLLED for (int half = 0; half < 2; half++) {
            left_by(warp(), fragment_row(half), COLUMNS) = largest[half];
            left_by(warp(), fragment_row(half), COLUMNS + 1) = quad_reduce(totals[half], Sum());
        }
        __syncthreads();
        ROLLED for (int i = threadIdx.x * PACK; i < ROWS * COLUMNS;
                    i += blockDim.x * PACK) if (first_column + i % COLUMNS < op.head_size)
            with_query(i / COLUMNS,
                       [&](int sequence, int head) { store_pack(i / COLUMNS, i % COLUMNS, sequence, head); });
    }

    const Division<T> &division;
    const Attention<T> &op;
    SharedTile<ROWS, WIDTH> queries;
    int first_column, first_head, key_head, first_sequence;
    Fragment<COLUMNS> sums = {};
    float largest[2] = {-FLT_MAX, -FLT_MAX}, totals[2] = {};
};

template <class T, int WIDTH>
__global__ void __launch_bounds__(MAX_WARPS *WARP, WIDTH <= 128 ? 3 : 1)
    tiles_kernel(const __grid_constant__ Division<T> division) {
    extern __shared__ __align__(1024) char memory[];
    require_tensor_cores<T>();
    Block<T, WIDTH>(division, shared_address(memory)).run();
}

// A thread joins the splits of a pack of out. One that saw no key has an lse of -inf.
template <class T>
__global__ void __launch_bounds__(MERGE_THREADS) merge_kernel(const __grid_constant__ Division<T> division) {
    constexpr int LOADS = 8;
    const Attention<T> &op = division.op;
    int place = (blockIdx.x * MERGE_THREADS + threadIdx.x) * PACK;
    admit_next();
    await_earlier();
    if (place >= op.q.rows * op.q.columns)
        return;
    float top = -FLT_MAX, total = 0;
    Floats sum = {};
    for (int first = 0; first < division.splits; first += LOADS) {
        Floats terms[LOADS];
        float lses[LOADS], raised = top;
        UNROLLED for (int s = 0; s < LOADS; s++) {
            int split = min(first + s, division.splits - 1);
            terms[s] = division.partials.load(split, place / PACK);
            lses[s] = division.partial_lse(split)[place / op.head_size];
            raised = fmaxf(raised, lses[s]);
        }
        float fade = __expf(top - raised);
        top = raised, total *= fade, sum = floats_of([&](int i) { return sum[i] * fade; });
        UNROLLED for (int s = 0; s < LOADS; s++) {
            float weight = first + s < division.splits ? __expf(lses[s] - top) : 0;
            total += weight, sum = floats_of([&](int i) { return sum[i] + weight * terms[s][i]; });
        }
    }
    int sequence = place / (int)op.q.columns, column = place % (int)op.q.columns;
    (Pack<T> &)op.out.at(sequence, column) =
        Pack<T>::rounded(floats_of([&](int i) { return total == 0 ? 0 : __fdividef(sum[i], total); }));
    if (op.lse.columns && column % op.head_size == 0)
        op.lse.at(sequence, column / op.head_size) = total == 0 ? 0 : top + __logf(total);
}

template <class T, int WIDTH = PANEL_COLUMNS>
const char *attend_as(const decode_attention_args &args, const Launch &launch) {
    if constexpr (WIDTH < MAX_HEAD_SIZE)
        if (args.head_size > WIDTH)
            return attend_as<T, 2 * WIDTH>(args, launch);
    using Worker = Block<T, WIDTH>;
    Attention<T> op(args);
    int key_heads = (int)(args.k_cache.columns / args.head_size), member_rows = std::min(op.group, ROWS);
    int head_chunks = (int)divide_up(op.group, ROWS),
        column_chunks = (int)divide_up(op.head_size, Worker::COLUMNS);
    int64_t chunks = key_heads * head_chunks * column_chunks,
            wanted = BLOCKS_PER_PROCESSOR * launch.processors;
    // Sequences go together only while a few splits can still fill the card.
    int members =
        (int)std::clamp<int64_t>(args.q.rows * chunks * SHARED_SPLITS / wanted, 1, ROWS / member_rows);
    int64_t blocks = divide_up(args.q.rows, members) * chunks;
    int64_t room = std::min<int64_t>(args.scratch.columns, MAX_KEY_PARTIAL_BYTES) / key_split_bytes(&args);
    int splits = (int)std::clamp<int64_t>(std::min(divide_up(wanted, blocks), room), 1, MAX_KEY_SPLITS);
    Division<T> division = {op,
                            {(float4 *)args.scratch.data, (int)(args.q.rows * args.q.columns / PACK)},
                            members,
                            member_rows,
                            key_heads,
                            head_chunks,
                            column_chunks,
                            splits};
    int warps = std::min(MAX_WARPS, (launch.shared_bytes_limit - Worker::Keys::BYTES) / Worker::RING_BYTES);
    TRY(launch_overlapping<tiles_kernel<T, WIDTH>>(launch, dim3(blocks, division.splits), warps * WARP,
                                                   Worker::Keys::BYTES + warps * Worker::RING_BYTES,
                                                   division));
    if (division.splits == 1)
        return nullptr;
    return launch_overlapping<merge_kernel<T>>(
        launch, divide_up(args.q.rows * args.q.columns / PACK, MERGE_THREADS), MERGE_THREADS, 0, division);
}

} // namespace

const char *attend_in_tiles(const decode_attention_args &op, const Launch &launch) {
    return op.q.dtype == DTYPE_BF16 ? attend_as<bf16>(op, launch) : attend_as<f16>(op, launch);
}

} // namespace generation
