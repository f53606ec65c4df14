/* What the driver sees of the simulator. native.py reads the structures of both headers, so each of
   their fields is 8 bytes wide, or an array of such, or another of these structures. */
#include <stddef.h>
#include <stdint.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
};

enum { MOST_THREADS = 1024, PARAMETER_BYTES = 4096, SHARED_BYTES = 48 << 10 };

/* What launches have done. An instruction counts once for each warp that issues it. */
typedef struct {
    int64_t grids, most_threads;
    int64_t instructions, wide_instructions; /* Wide ones compute on 64-bit integers. */
    int64_t depth;                           /* The instructions of each grid's longest warp. */
    int64_t sectors;                         /* Of 32 bytes, in global memory, for each access. */
    int64_t atomics, shared_atomics;         /* One for each lane. */
} Counts;

typedef struct {
    Counts counts;
    /* The driver's counters. */
    int64_t launches, downloads, uploads, allocations, bytes, peak_bytes, modules, last_stream;
    int64_t memsets, waits, context_waits, captures, graph_launches, graphs;
    /* Settings. A seed other than 0 has warps and lanes take turns at random. */
    int64_t capacity, capability, multiprocessors, resident_threads, fail_next, seed, counts_sectors;
    int64_t lacks_memory_pools;
} Facts;

extern Facts stand_in_facts;

/* The latest grids, each at its number modulo the length of the ring. */
enum { RECORDS = 65536 };

typedef struct {
    Counts counts;
    const char *name;
} Record;

typedef struct {
    uint64_t start, size;
} Span;

/* A PTX entry, as decode.py leaves it. */
typedef struct {
    const char *name;
    const struct BasicBlock *blocks;
    const uint64_t *literals; /* Pairs of a register and its value. */
    const Span *parameters;   /* Where each lies among the bytes of all. */
    const uint8_t *constants; /* The module's variables. */
    int64_t literal_count, parameter_count, registers, thread_limit;
    int64_t parameter_bytes, constant_bytes, shared_bytes, local_bytes;
} Kernel;

typedef struct {
    Kernel *kernel;
    uint64_t blocks, threads, dynamic_shared_bytes;
    uint64_t parameters[512];
} Launch;

/* A launch with a copy of its parameters, to be freed with `free`. Null if its shape is illegal. */
Launch *prepare(Kernel *kernel, unsigned blocks, unsigned threads, unsigned shared, void **values);

/* The grid may touch only the `count` spans of global memory in `reachable`. */
int run_grid(const Launch *launch, const Span *reachable, size_t count);
