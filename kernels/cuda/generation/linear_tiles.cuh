// decode_linear's `multiply` and `finish`. A block takes a tile of rows of one part, a tile of tokens
// and one split of the columns, which pass through a ring of stages in shared memory.
//
// A byte of codes becomes two levels by one load from a table in which each lane has its own bank, and then
// two weights by one multiplication.
#ifndef QLC_KERNELS_CUDA_GENERATION_LINEAR_TILES_CUH
#define QLC_KERNELS_CUDA_GENERATION_LINEAR_TILES_CUH

#include "kernels/cuda/generation/linear_feeds.cuh"
#include "kernels/cuda/generation/linear_sums.cuh"

namespace generation {

struct Part {
    Quantized weights;
    int rows, first_column, first_tile;
};

template <class T> DEVICE Pack<T> &pack_at(const Tensor &matrix, int row, int column) {
    return (Pack<T> &)((T *)matrix.data)[row * matrix.stride + column];
}

// Where results go. Every row of these is aligned.
template <class T> struct Output {
    View<T> bias;
    Tensor addend, out; // of T, or f32
    Partials partials;
    int rows, row_packs, splits;

    DEVICE Floats added_at(int token, int column) const {
        Pack<T> biases = bias.columns ? (const Pack<T> &)bias.data[column] : Pack<T>{};
        Floats addends = !addend.columns             ? Floats{}
                         : addend.dtype == DTYPE_F32 ? pack_at<float>(addend, token, column).widened()
                                                     : pack_at<T>(addend, token, column).widened();
        return floats_of([&](int i) { return biases[i] + addends[i]; });
    }

    DEVICE void store(int token, int column, const Floats &values) const {
        if (out.dtype == DTYPE_F32)
            pack_at<float>(out, token, column) = Pack<float>::rounded(values);
        else
            pack_at<T>(out, token, column) = Pack<T>::rounded(values);
    }
};

template <class T> struct Product : Output<T> {
    Part parts[MAX_PARTS];
    const float *narrow;
    View<T> b;
    int columns, rank, ranks, slices;
};

// Shared memory holds the ring, the table, each warp's scales, and what the feed needs.
template <template <class, int> class SumsOf, template <class> class FeedOf, class Ring_, int REGISTERS>
struct Tiling {
    using Ring = Ring_;
    using Feed = FeedOf<Ring>;
    template <class T> using Sums = SumsOf<T, Ring::TOKENS>;
    static constexpr int TABLE_BYTES = 256 * WARP * 4, SCALE_BYTES = WARP * FRAGMENT_ROWS * 2;
    static constexpr int FEED_OFFSET = Ring::BYTES + TABLE_BYTES + Ring::WARPS * SCALE_BYTES;
    static constexpr int SHARED_BYTES = FEED_OFFSET + Feed::BYTES, SUM_STRIDE = Ring::ROWS + 4;
    // The registers that it leaves let a block start beside the kernel before it.
    static constexpr int BOUNDING_THREADS = (64 << 10) / REGISTERS / 128 * 128;
    static_assert(SHARED_BYTES <= 227 << 10, "no card has that much shared memory");
    static_assert(Feed::AHEAD >= 1 && Ring::TOKENS * SUM_STRIDE * 4 <= FEED_OFFSET);
};

template <class T, class Tiles> struct Multiplication {
    typename Tiles::Feed::Sources sources;
    Product<T> op;
};

template <class T> DEVICE uint32_t pair_of(float low, float high) {
    return Pack<T>::rounded({{low, high}}).words[0];
}

// Both values of `pair` times one of `factors`.
template <class T> DEVICE uint32_t scaled(uint32_t pair, uint32_t factors, int which) {
    if constexpr (!IS_BF16<T>)
        return word_of(__hmul2((__half2 &)pair,
                               which ? __high2half2((__half2 &)factors) : __low2half2((__half2 &)factors)));
    else if constexpr (!BEFORE_AMPERE)
        return word_of(__hmul2((__nv_bfloat162 &)pair, which ? __high2bfloat162((__nv_bfloat162 &)factors)
                                                             : __low2bfloat162((__nv_bfloat162 &)factors)));
    return 0;
}

template <class T, class Tiles> class Tile {
    using Ring = typename Tiles::Ring;

  public:
    DEVICE Tile(const Multiplication<T, Tiles> &problem, uint32_t shared)
        : op(problem.op), ring(ring_of(op, shared)), part(op.parts[ring.part]), table(shared + Ring::BYTES),
          scales(table + Tiles::TABLE_BYTES + warp() * Tiles::SCALE_BYTES),
          feed(problem.sources, ring, shared + Tiles::FEED_OFFSET) {}

    DEVICE void run() {
        float level = four_bit_level(part.weights.levels, lane() % NF4_LEVELS);
        feed.begin();
        load_b(0);
        decode_scales(0);
        fill_table(level);
        __syncthreads();
        await_earlier();
        admit_next(); // no sooner, which Launch::follows_decoding relies on
        feed.resume();
        ROLLED for (int rank = 0; rank < op.rank; rank += PANEL_COLUMNS) {
            if (rank > 0)
                load_b(rank);
            add_adapter(rank);
        }
        for (int stage = 0, slot = 0; stage < ring.count; stage++) {
            if (stage > 0 && stage % WINDOW_STAGES == 0)
                decode_scales(stage);
            slot = add_stage(stage, slot);
        }
        sums.finish(panels[1]);
        store();
    }

  private:
    static constexpr int TOKENS = Ring::TOKENS, COLUMNS = Ring::COLUMNS, BLOCKS = Ring::BLOCKS;
    static constexpr int THREADS = Ring::THREADS, WINDOW_STAGES = WARP / BLOCKS;

    static DEVICE Ring ring_of(const Product<T> &op, uint32_t shared) {
        int tile = blockIdx.y, index = (tile >= op.parts[1].first_tile) + (tile >= op.parts[2].first_tile);
        int split = blockIdx.z, all = (op.columns + COLUMNS - 1) / COLUMNS, first = split * all / op.splits;
        return {shared,
                index,
                (int)blockIdx.x * TOKENS,
                (tile - op.parts[index].first_tile) * Ring::ROWS,
                first * COLUMNS,
                (split + 1) * all / op.splits - first};
    }

    static DEVICE int warp() {
        return threadIdx.x / WARP;
    }

    static DEVICE int lane() {
        return threadIdx.x % WARP;
    }

    // Of the part, for one of the warp's rows. Those past the end repeat the last.
    DEVICE int weight_row(int own) const {
        return min(ring.first_row + warp() * FRAGMENT_ROWS + own, part.rows - 1);
    }

    // The lane has level number lane % 16.
    DEVICE void fill_table(float level) const {
        UNROLLED for (int done = 0; done < Tiles::TABLE_BYTES / 16; done += THREADS) {
            int chunk = done + threadIdx.x, byte = chunk / 8;
            uint32_t pair = pair_of<T>(__shfl_sync(ALL_LANES, level, byte / NF4_LEVELS),
                                       __shfl_sync(ALL_LANES, level, byte % NF4_LEVELS));
            if (byte < 256)
                shared_at<uint4>(table + chunk * 16) = {pair, pair, pair, pair};
        }
    }

    // A lane decodes one of the next 32 blocks of each of the warp's rows, and pairs the rows as a quad has
    // them.
    DEVICE void decode_scales(int stage) const {
        const Quantized &weights = part.weights;
        uint32_t row_blocks = op.columns / NF4_BLOCK;
        asm volatile("" : "+r"(row_blocks)); // or the rows' addresses would be kept in registers throughout
        uint32_t first = weight_row(0) * row_blocks + ring.first_column / NF4_BLOCK + stage * BLOCKS + lane();
        auto block = [&](int row) { return min(first + row * row_blocks, part.rows * row_blocks - 1); };
        float values[FRAGMENT_ROWS];
        if (weights.group_scales) {
            UNROLLED for (int row = 0; row < FRAGMENT_ROWS; row++) {
                int code = __ldg((const uint8_t *)weights.scales + block(row)) - SCALE_ZERO_CODE;
                float factor = __ldg(weights.group_scales + block(row) / NF4_GROUP);
                __builtin_assume(abs(code) >= 0); // which leaves one load of the map
                values[row] = scale_level(SCALE_ZERO_CODE + abs(code)) * (code < 0 ? -factor : factor) +
                              __ldg(weights.offset);
            }
        } else {
            UNROLLED for (int row = 0; row < FRAGMENT_ROWS; row++) values[row] =
                __ldg((const float *)weights.scales + block(row));
        }
        auto pair = [&](int row) { return pair_of<T>(values[row], values[row + 8]); };
        __syncwarp();
        shared_at<uint4>(scales + lane() * 32) = {pair(0), pair(1), pair(2), pair(3)};
        shared_at<uint4>(scales + lane() * 32 + 16) = {pair(4), pair(5), pair(6), pair(7)};
        __syncwarp();
    }

    // A lane's part of one block of the warp's rows.
    struct Codes {
        uint32_t words[4]; // the upper and lower row of 32 columns, then of the next
        uint32_t scales;
    };

    DEVICE Codes read_codes(int slot, int block, int in_window) const {
        Codes codes;
        auto address_of = [&](int row, int column) {
            return ring.codes(slot, warp() * FRAGMENT_ROWS + row, 2 * block + column / 8);
        };
        if constexpr (FOR_VOLTA) {
            UNROLLED for (int w = 0; w < 4; w++) codes.words[w] =
                shared_at<uint32_t>(address_of(fragment_row(w % 2), w / 2 * 8) + quad_member() * 4);
        } else {
            memcpy(codes.words, read_square<SquareUse::LEFT>(address_of).words, sizeof codes.words);
        }
        codes.scales = shared_at<uint32_t>(scales + in_window * 32 + quad_index() * 4);
        return codes;
    }

    DEVICE void dequantize(Panel<T> &weights, const Codes &codes) const {
        UNROLLED for (int i = 0; i < 16; i++) {
            int s = i / 4, lower = i % 2, byte = s % 2 * 2 + i % 4 / 2;
            // One instruction picks the byte, multiplies it by the table's stride, and adds the lane's place.
            uint32_t entry =
                __dp4a(codes.words[s / 2 * 2 + lower], (uint32_t)WARP * 4 << 8 * byte, table + lane() * 4);
            weights.squares[s].words[i % 4] = scaled<T>(shared_at<uint32_t>(entry), codes.scales, lower);
        }
    }

    // Gives the stage's slot.
    DEVICE int add_stage(int stage, int earlier_slot) {
        int slot = feed.acquire(stage);
        // with more than two panels in a row, ptxas waits for each matmul
        ROLLED
        for (int block = 0; block < BLOCKS; block += 2) {
            int in_window = stage % WINDOW_STAGES * BLOCKS + block;
            Codes first = read_codes(slot, block, in_window),
                  second = read_codes(slot, block + 1, in_window + 1);
            dequantize(panels[0], first);
            sums.add(panels[0], panels[1], ring.input(slot, block));
            if (block == 0 && stage > 0)
                feed.release(earlier_slot);
            dequantize(panels[1], second);
            sums.add(panels[1], panels[0], ring.input(slot, block + 1));
        }
        return slot;
    }

    // Sums the slices that fall to this split, for four columns of a token's narrow.
    DEVICE uint2 narrow_at(int token, int rank) const {
        constexpr int LOADS = 8;
        int64_t slice_floats = (int64_t)op.rows * op.ranks, step = op.splits * slice_floats;
        const float *term =
            op.narrow + blockIdx.z * slice_floats + (int64_t)token * op.ranks + ring.part * op.rank + rank;
        float4 total = {};
        ROLLED for (int slice = blockIdx.z; token < op.rows && rank < op.rank && slice < op.slices;) {
            float4 terms[LOADS] = {};
            UNROLLED for (int i = 0; i < LOADS; i++, slice += op.splits, term += step) {
                if (slice < op.slices)
                    terms[i] = *(const float4 *)term;
            }
            UNROLLED for (int i = 0; i < LOADS; i++) total = {total.x + terms[i].x, total.y + terms[i].y,
                                                              total.z + terms[i].z, total.w + terms[i].w};
        }
        return {pair_of<T>(total.x, total.y), pair_of<T>(total.z, total.w)};
    }

    DEVICE void load_b(int first_rank) {
        UNROLLED for (int half = 0; half < 2; half++) {
            const T *row =
                &op.b.at(part.first_column + weight_row(fragment_row(half)), first_rank + lane_column());
            UNROLLED for (int i = 0; i < PANEL_COLUMNS / 8; i++) {
                panels[1].squares[i / 2].words[i % 2 * 2 + half] =
                    first_rank + 8 * i < op.rank ? *(const uint32_t *)(row + 8 * i) : 0;
            }
        }
    }

    // A panel of narrow passes through the last slot, which the ring has yet to use.
    DEVICE void add_adapter(int first_rank) {
        auto tile = ring.input(Ring::COUNT - 1, 0);
        ROLLED for (int i = threadIdx.x; i < TOKENS * PANEL_COLUMNS / 4; i += THREADS) {
            int token = i / 4 % TOKENS, rank = i / 4 / TOKENS * 16 + i % 4 * 4;
            shared_at<uint2>(tile.address + tile.offset(token, rank) + rank % CHUNK_COLUMNS * 2) =
                narrow_at(ring.first_token + token, first_rank + rank);
        }
        sums.publish();
        __syncthreads();
        sums.add(panels[1], panels[0], tile);
        sums.finish(panels[1]);
        __syncthreads();
    }

    // Through shared memory, where the sums turn to lie by tokens.
    DEVICE void store() {
        constexpr int PACKS = Ring::ROWS / PACK;
        __syncthreads();
        sums.values.for_each([&](float sum, int half, int column) {
            int row = warp() * FRAGMENT_ROWS + fragment_row(half);
            shared_at<float>(ring.address + ((column + lane_column()) * Tiles::SUM_STRIDE + row) * 4) = sum;
        });
        __syncthreads();
        int row = threadIdx.x % PACKS * PACK, column = part.first_column + ring.first_row + row;
        int tokens = ring.first_row + row < part.rows ? min(TOKENS, op.rows - ring.first_token) : 0;
        ROLLED for (int own = threadIdx.x / PACKS; own < tokens; own += THREADS / PACKS) {
            Floats sum = shared_at<Pack<float>>(ring.address + (own * Tiles::SUM_STRIDE + row) * 4).widened();
            int token = ring.first_token + own;
            if (op.splits > 1) {
                op.partials.store(blockIdx.z, token * op.row_packs + column / PACK, sum);
                continue;
            }
            Floats added = op.added_at(token, column);
            op.store(token, column, floats_of([&](int i) { return sum[i] + added[i]; }));
        }
    }

    const Product<T> &op;
    const Ring ring;
    const Part &part;
    uint32_t table, scales;
    typename Tiles::Feed feed;
    typename Tiles::template Sums<T> sums;
    Panel<T> panels[2] = {};
};

template <class T, class Tiles>
__global__ void __launch_bounds__(Tiles::BOUNDING_THREADS, 1)
    multiply_kernel(const __grid_constant__ Multiplication<T, Tiles> problem) {
    extern __shared__ __align__(1024) char memory[];
    require_tensor_cores<T>();
    if constexpr (Tiles::template Sums<T>::COMPILED)
        Tile<T, Tiles>(problem, shared_address(memory)).run();
}

constexpr int FINISH_THREADS = 128;

// A thread adds up a pack's terms, with LOADS of them in flight.
template <class T, int LOADS>
__global__ void __launch_bounds__(FINISH_THREADS) finish_kernel(const __grid_constant__ Output<T> op) {
    int pack = blockIdx.x * FINISH_THREADS + threadIdx.x, token = pack / op.row_packs,
        column = pack % op.row_packs * PACK;
    admit_next();
    await_earlier();
    if (token >= op.rows)
        return;
    Floats total = {};
    ROLLED for (int first = 0; first < op.splits; first += LOADS) {
        Floats terms[LOADS];
        UNROLLED for (int s = 0; s < LOADS; s++) terms[s] =
            first + s < op.splits ? op.partials.load(first + s, pack) : Floats{};
        if (first == 0)
            total = op.added_at(token, column);
        UNROLLED for (int s = 0; s < LOADS; s++) total =
            floats_of([&](int i) { return total[i] + terms[s][i]; });
    }
    op.store(token, column, total);
}

template <class T> const char *finish(const Output<T> &op, const Launch &launch) {
    int64_t blocks = divide_up(op.partials.packs, FINISH_THREADS);
    return op.splits > 4 ? launch_overlapping<finish_kernel<T, 8>>(launch, blocks, FINISH_THREADS, 0, op)
                         : launch_overlapping<finish_kernel<T, 4>>(launch, blocks, FINISH_THREADS, 0, op);
}

// Splits the columns until there are about `blocks` blocks, if the scratch has room.
template <class T, class Tiles>
const char *multiply_in(const decode_linear_args &op, int blocks, const Launch &launch) {
    using Ring = typename Tiles::Ring;
    LinearScratch scratch = linear_scratch(&op);
    int column = 0, tiles = 0;
    auto next_part = [&](int index) {
        dequantize_nf4_args source = linear_part(&op, index);
        Part part = {Quantized(source, op.fp4 ? LEVELS_FP4 : LEVELS_NF4), (int)source.out.rows, column,
                     tiles};
        column += part.rows, tiles += (int)divide_up(part.rows, Ring::ROWS);
        return part;
    };
    const Part parts[] = {next_part(0), next_part(1), next_part(2)};
    int64_t token_tiles = divide_up(op.x.rows, Ring::TOKENS), results = op.out.rows * op.out.columns;
    int64_t room = (std::min(op.scratch.columns, scratch.useful_bytes) - scratch.least_bytes) / (results * 4);
    int64_t stages = divide_up(op.x.columns, Ring::COLUMNS);
    int64_t most = std::max<int64_t>(1, std::min({blocks / (tiles * token_tiles), room, stages}));
    int splits = (int)divide_up(stages, divide_up(stages, most)); // more would not shorten the longest
    Partials partials = {(float4 *)((char *)op.scratch.data + scratch.least_bytes), (int)(results / PACK)};
    Output<T> output = {view<T>(op.bias), op.addend, op.out, partials, (int)op.x.rows, column / PACK, splits};
    Multiplication<T, Tiles> problem = {{},
                                        {output,
                                         {parts[0], parts[1], parts[2]},
                                         (const float *)scratch.narrow.data,
                                         view<T>(op.b),
                                         (int)op.x.columns,
                                         (int)op.b.columns,
                                         (int)scratch.narrow.columns,
                                         slices_of(op, launch)}};
    TRY(Tiles::Feed::describe(op, problem.sources));
    TRY(launch_overlapping<multiply_kernel<T, Tiles>>(launch, dim3(token_tiles, tiles, splits), Ring::THREADS,
                                                      Tiles::SHARED_BYTES, problem));
    return splits > 1 ? finish(output, launch) : nullptr;
}

} // namespace generation

#endif
