/* A stand-in for the part of NVIDIA's driver API that unspool calls.

   It is stricter than the driver: commands wait in their stream until something synchronises it,
   new memory holds garbage, and memory exists only between its allocation and its release in the
   order of their streams. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { DEVICES = 2, MOST_STREAMS = 1024, FIRST_STREAM = 16, POISONED_BYTES = 1 << 20 };

typedef struct {
    Span span;
    int device, pooled, usable;
} Block;

typedef enum { LAUNCH, COPY, FILL, ALLOCATE, RELEASE, FOLLOW } Action;

/* What an event has recorded: the commands of a stream that came before a serial number. */
typedef struct {
    uintptr_t stream;
    uint64_t before;
} Event;

typedef struct Command {
    Action action;
    void *target;
    const void *source;
    size_t size;
    int byte, device;
    uint64_t addresses[2]; /* Those of the two that are the device's. */
    Launch *launch;
    Event followed;
    uintptr_t stream;
    uint64_t serial;
    pthread_t thread;
    struct Command *next;
} Command;

typedef struct {
    Command *first, **end;
    int instantiated;
} Graph;

typedef struct Function {
    Kernel *kernel;
    uintptr_t module;
    struct Function *next;
} Function;

Facts stand_in_facts = {
    .capacity = 1 << 30, .capability = 80, .multiprocessors = 4, .resident_threads = 512};
uintptr_t (*stand_in_load)(const char *ptx); /* Gives 0 if it cannot. */
Kernel *(*stand_in_lookup)(uintptr_t module, const char *name);

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int initialized, contexts[DEVICES], retained[DEVICES], sticky[DEVICES];
static int stream_devices[MOST_STREAMS], streams;
static __thread int stack[64], depth;
static Graph *captures[MOST_STREAMS];
static Block *blocks; /* In order of address. */
static size_t block_count;
static uint64_t serials;
static Function *functions;
static Command *queue, **queue_end = &queue;

#define DEVICE stack[depth - 1]
#define REQUIRE(condition, error) \
    if (!(condition)) return error

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define STARTED()                                                                  \
    __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock);        \
    int planted = stand_in_facts.fail_next;                                        \
    stand_in_facts.fail_next = 0;                                                  \
    REQUIRE(!planted, planted);                                                    \
    REQUIRE(initialized, NOT_INITIALIZED)

#define IN_CONTEXT()                 \
    STARTED();                       \
    REQUIRE(depth, INVALID_CONTEXT); \
    REQUIRE(!sticky[DEVICE], sticky[DEVICE])

/* How many blocks start at or below the address. */
static size_t rank(uint64_t address) {
    size_t low = 0, high = block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle].span.start <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

static Block *holding(uint64_t address, size_t size) {
    size_t below = rank(address);
    Block *b = below ? &blocks[below - 1] : NULL;
    int inside = b && size <= b->span.size && address - b->span.start <= b->span.size - size;
    return inside && b->device == DEVICE ? b : NULL;
}

static Block *usable(uint64_t address, size_t size) {
    Block *block = holding(address, size);
    return block && block->usable ? block : NULL;
}

static void remove_block(Block *block) {
    free((void *)block->span.start);
    memmove(block, block + 1, (blocks + --block_count - block) * sizeof *block);
}

static int is_stream(uintptr_t stream) {
    uintptr_t k = stream - FIRST_STREAM;
    return stream <= 2 || (k < (uintptr_t)streams && stream_devices[k] == DEVICE);
}

static Graph *capture_of(uintptr_t stream) {
    return stream >= FIRST_STREAM && is_stream(stream) ? captures[stream - FIRST_STREAM] : NULL;
}

static void *duplicate(const void *original, size_t size) {
    return original ? memcpy(malloc(size), original, size) : NULL;
}

static void append(Command ***end, Command command) {
    command.next = NULL;
    **end = duplicate(&command, sizeof command);
    *end = &(**end)->next;
}

static int enqueue(Command command, uintptr_t stream) {
    REQUIRE(is_stream(stream), INVALID_HANDLE);
    Graph *graph = capture_of(stream);
    if (graph) {
        REQUIRE(command.action == LAUNCH || command.action == FILL, STREAM_CAPTURE_UNSUPPORTED);
        return append(&graph->end, command), SUCCESS;
    }
    command.stream = stream ? stream : 1;
    command.device = DEVICE;
    command.serial = serials++;
    command.thread = pthread_self();
    stand_in_facts.memsets += command.action == FILL;
    stand_in_facts.launches += command.action == LAUNCH;
    if (command.action == LAUNCH) stand_in_facts.last_stream = stream;
    return append(&queue_end, command), SUCCESS;
}

/* A kernel may touch the allocations that its parameters point into. */
static int run_launch(const Launch *launch) {
    Span reachable[PARAMETER_BYTES / 8];
    size_t count = 0;
    for (int k = 0; k < launch->kernel->parameter_bytes / 8; k++) {
        Block *block = launch->parameters[k] >> 16 ? usable(launch->parameters[k], 1) : NULL;
        if (block) reachable[count++] = block->span;
    }
    return run_grid(launch, reachable, count);
}

static int drain(Event upto);

static int execute(Command *c) {
    for (int k = 0; k < 2; k++)
        REQUIRE(!c->addresses[k] || usable(c->addresses[k], c->size), ILLEGAL_ADDRESS);
    switch (c->action) {
    case LAUNCH: return run_launch(c->launch);
    case COPY: return memcpy(c->target, c->source, c->size), SUCCESS;
    case FILL: return memset(c->target, c->byte, c->size), SUCCESS;
    case ALLOCATE: return holding((uint64_t)c->target, 1)->usable = 1, SUCCESS;
    case RELEASE: return remove_block(holding(c->addresses[0], 1)), SUCCESS;
    default: return drain(c->followed);
    }
}

/* Run the commands that an event covers. Its stream may be 0 for all. */
static int drain(Event upto) {
    for (Command **link = &queue, *c; (c = *link) && c->serial < upto.before;) {
        if (c->device != DEVICE || (upto.stream && c->stream != upto.stream)) {
            link = &c->next;
            continue;
        }
        if (!(*link = c->next)) queue_end = link;
        if (!sticky[DEVICE]) sticky[DEVICE] = execute(c);
        if (c->action == FOLLOW) link = &queue; /* Earlier commands have gone too. */
        free(c->launch);
        free(c);
    }
    return sticky[DEVICE];
}

static int is_idle(void) {
    for (Command *c = queue; c; c = c->next)
        if (c->device == DEVICE && c->action != RELEASE && c->action != FOLLOW &&
            pthread_equal(c->thread, pthread_self()))
            return 0;
    return 1;
}

int cuGetErrorName(int error, const char **text) {
#define NAME(name) error == name ? "CUDA_ERROR_" #name:
    *text = NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(NO_DEVICE)
        NAME(INVALID_DEVICE) NAME(INVALID_CONTEXT) NAME(INVALID_PTX) NAME(INVALID_HANDLE)
            NAME(NOT_FOUND) NAME(ILLEGAL_ADDRESS) NAME(MISALIGNED_ADDRESS) NAME(LAUNCH_FAILED)
                NAME(NOT_SUPPORTED) NAME(STREAM_CAPTURE_UNSUPPORTED) NULL;
    return *text ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorString(int error, const char **text) {
    int status = cuGetErrorName(error, text);
    if (*text) *text = "reported by the stand-in";
    return status;
}

int cuInit(unsigned flags) {
    initialized = 1;
    STARTED();
    return flags ? INVALID_VALUE : SUCCESS;
}

int cuDriverGetVersion(int *version) { return *version = 12040, SUCCESS; }

int cuDeviceGetCount(int *count) {
    STARTED();
    return *count = DEVICES, SUCCESS;
}

#define WITH_DEVICE() \
    STARTED();        \
    REQUIRE(0 <= device && device < DEVICES, INVALID_DEVICE)

int cuDeviceGet(int *handle, int device) {
    WITH_DEVICE();
    return *handle = device, SUCCESS;
}

int cuDeviceGetName(char *name, int length, int device) {
    WITH_DEVICE();
    return snprintf(name, length, "Stand-in GPU"), SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    WITH_DEVICE();
    switch (attribute) {
    case 16: return *value = stand_in_facts.multiprocessors, SUCCESS;
    case 39: return *value = stand_in_facts.resident_threads, SUCCESS;
    case 115: return *value = !stand_in_facts.lacks_memory_pools, SUCCESS;
    case 75: return *value = stand_in_facts.capability / 10, SUCCESS;
    case 76: return *value = stand_in_facts.capability % 10, SUCCESS;
    }
    return INVALID_VALUE;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    WITH_DEVICE();
    return *bytes = stand_in_facts.capacity, SUCCESS;
}

int cuDevicePrimaryCtxRetain(int **context, int device) {
    WITH_DEVICE();
    retained[device] = 1;
    return *context = &contexts[device], SUCCESS;
}

int cuCtxPushCurrent_v2(int *context) {
    REQUIRE(initialized, NOT_INITIALIZED);
    uintptr_t device = context - contexts;
    REQUIRE(device < DEVICES && retained[device] && depth < 64, INVALID_CONTEXT);
    return stack[depth++] = device, SUCCESS;
}

int cuCtxPopCurrent_v2(int **context) {
    REQUIRE(depth, INVALID_CONTEXT);
    return *context = &contexts[stack[--depth]], SUCCESS;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT();
    stand_in_facts.context_waits++;
    return drain((Event){0, serials});
}

int cuStreamCreate(uintptr_t *stream, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(flags <= 1 && streams < MOST_STREAMS, INVALID_VALUE);
    stream_devices[streams] = DEVICE;
    return *stream = FIRST_STREAM + streams++, SUCCESS;
}

int cuStreamSynchronize(uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(is_stream(stream), INVALID_HANDLE);
    REQUIRE(!capture_of(stream), STREAM_CAPTURE_UNSUPPORTED);
    stand_in_facts.waits++;
    return drain((Event){stream ? stream : 1, serials});
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT();
    return *event = calloc(1, sizeof **event), SUCCESS;
}

int cuEventRecord(Event *event, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(event && is_stream(stream) && !capture_of(stream), INVALID_HANDLE);
    return *event = (Event){stream ? stream : 1, serials}, SUCCESS;
}

int cuCtxRecordEvent(int *context, Event *event) {
    IN_CONTEXT();
    REQUIRE(event && context == &contexts[DEVICE], INVALID_HANDLE);
    for (int k = 0; k < streams; k++) REQUIRE(!capture_of(FIRST_STREAM + k), STREAM_CAPTURE_UNSUPPORTED);
    return *event = (Event){0, serials}, SUCCESS;
}

int cuEventQuery(Event *event) {
    IN_CONTEXT();
    REQUIRE(event, INVALID_HANDLE);
    for (Command *c = queue; c && c->serial < event->before; c = c->next)
        if (c->device == DEVICE && (!event->stream || c->stream == event->stream))
            REQUIRE(c->action == RELEASE || c->action == FOLLOW, NOT_READY);
    return SUCCESS;
}

int cuStreamWaitEvent(uintptr_t stream, Event *event, unsigned flags) {
    IN_CONTEXT();
    REQUIRE(event && !flags, INVALID_VALUE);
    return enqueue((Command){FOLLOW, .followed = *event}, stream);
}

static Graph *new_graph(void) {
    Graph *graph = calloc(1, sizeof *graph);
    graph->end = &graph->first;
    return stand_in_facts.graphs++, graph;
}

static Command copy_of(const Command *original) {
    Command copy = *original;
    return copy.launch = duplicate(copy.launch, sizeof *copy.launch), copy;
}

static int destroy(Graph *graph, int instantiated) {
    IN_CONTEXT();
    REQUIRE(graph && graph->instantiated == instantiated, sticky[DEVICE] = INVALID_VALUE);
    for (Command *c; (c = graph->first); free(c)) graph->first = c->next, free(c->launch);
    return free(graph), stand_in_facts.graphs--, SUCCESS;
}

int cuStreamBeginCapture_v2(uintptr_t stream, int mode) {
    IN_CONTEXT();
    REQUIRE(is_stream(stream) && 0 <= mode && mode <= 2, INVALID_VALUE);
    REQUIRE(stream >= FIRST_STREAM && !capture_of(stream), STREAM_CAPTURE_UNSUPPORTED);
    stand_in_facts.captures++;
    return captures[stream - FIRST_STREAM] = new_graph(), SUCCESS;
}

int cuStreamEndCapture(uintptr_t stream, Graph **graph) {
    IN_CONTEXT();
    REQUIRE(*graph = capture_of(stream), INVALID_VALUE);
    return captures[stream - FIRST_STREAM] = NULL, SUCCESS;
}

int cuGraphInstantiate_v2(Graph **runnable, Graph *graph, void **fault, char *log, size_t size) {
    IN_CONTEXT();
    REQUIRE(graph && !graph->instantiated && (log || !size), INVALID_VALUE);
    *runnable = new_graph();
    for (Command *c = graph->first; c; c = c->next) append(&(*runnable)->end, copy_of(c));
    return (*runnable)->instantiated = 1, SUCCESS;
}

int cuGraphLaunch(Graph *graph, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(graph && graph->instantiated && is_stream(stream), INVALID_VALUE);
    for (Command *c = graph->first; c; c = c->next) enqueue(copy_of(c), stream);
    return stand_in_facts.graph_launches++, SUCCESS;
}

int cuGraphDestroy(Graph *graph) { return destroy(graph, 0); }

int cuGraphExecDestroy(Graph *graph) { return destroy(graph, 1); }

int cuModuleLoadDataEx(uintptr_t *module, const char *ptx, unsigned count, int *keys, void **values) {
    uintptr_t loaded = stand_in_load(ptx); /* It takes the GIL, so not under the lock. */
    IN_CONTEXT();
    REQUIRE(count == 0 || (count == 2 && keys[0] == 5 && keys[1] == 6), INVALID_VALUE);
    if (!loaded && count) snprintf(values[0], (uintptr_t)values[1], "the stand-in cannot read this");
    REQUIRE(loaded, INVALID_PTX);
    stand_in_facts.modules++;
    return *module = loaded, SUCCESS;
}

int cuModuleGetFunction(Kernel **function, uintptr_t module, const char *name) {
    *function = stand_in_lookup(module, name);
    IN_CONTEXT();
    REQUIRE(*function, NOT_FOUND);
    return functions = duplicate(&(Function){*function, module, functions}, sizeof *functions), SUCCESS;
}

int cuModuleUnload(uintptr_t module) {
    IN_CONTEXT();
    REQUIRE(module, INVALID_HANDLE);
    for (Command *c = queue; c; c = c->next)
        for (Function *f = functions; c->launch && f; f = f->next)
            if (f->kernel == c->launch->kernel) { /* The latest at that address. */
                REQUIRE(f->module != module, sticky[DEVICE] = INVALID_HANDLE);
                break;
            }
    return stand_in_facts.modules--, SUCCESS;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    IN_CONTEXT();
    Facts *facts = &stand_in_facts;
    void *memory;
    REQUIRE(size, INVALID_VALUE);
    REQUIRE(facts->bytes + (int64_t)size <= facts->capacity, OUT_OF_MEMORY);
    REQUIRE(!posix_memalign(&memory, 256, size), OUT_OF_MEMORY);
    memset(memory, 0xFF, size < POISONED_BYTES ? size : POISONED_BYTES);
    Block block = {{(uint64_t)memory, size}, DEVICE, .usable = 1};
    size_t place = rank(block.span.start);
    blocks = realloc(blocks, (block_count + 1) * sizeof block);
    memmove(blocks + place + 1, blocks + place, (block_count++ - place) * sizeof block);
    blocks[place] = block;
    facts->allocations++;
    facts->bytes += size;
    if (facts->bytes > facts->peak_bytes) facts->peak_bytes = facts->bytes;
    return *address = block.span.start, SUCCESS;
}

int cuMemAllocAsync(uint64_t *address, size_t size, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(!stand_in_facts.lacks_memory_pools, NOT_SUPPORTED);
    int status = cuMemAlloc_v2(address, size);
    REQUIRE(!status, status);
    Block *block = holding(*address, size);
    block->pooled = 1, block->usable = 0;
    return enqueue((Command){ALLOCATE, (void *)*address}, stream);
}

/* Finalisers swallow errors, so those of the next two are made to last. */
int cuMemFree_v2(uint64_t address) {
    IN_CONTEXT();
    Block *block = usable(address, 1);
    REQUIRE(block && block->span.start == address && is_idle(), sticky[DEVICE] = INVALID_VALUE);
    stand_in_facts.bytes -= block->span.size;
    stand_in_facts.context_waits += !block->pooled;
    return remove_block(block), SUCCESS;
}

int cuMemFreeAsync(uint64_t address, uintptr_t stream) {
    IN_CONTEXT();
    Block *block = holding(address, 1);
    REQUIRE(block && block->span.start == address && block->pooled, sticky[DEVICE] = INVALID_VALUE);
    stand_in_facts.bytes -= block->span.size;
    block->pooled = 0;
    for (Command *c = queue; c; c = c->next)
        if (c->device == DEVICE && c->stream == stream)
            return sticky[DEVICE] = enqueue((Command){RELEASE, .size = 1, .addresses = {address}}, stream);
    REQUIRE(block->usable && is_stream(stream), sticky[DEVICE] = INVALID_VALUE);
    return remove_block(block), SUCCESS;
}

int cuMemcpyHtoDAsync_v2(uint64_t target, const void *source, size_t size, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(source && holding(target, size), INVALID_VALUE);
    stand_in_facts.uploads++;
    return enqueue((Command){COPY, (void *)target, source, size, .addresses = {target}}, stream);
}

int cuMemcpyDtoHAsync_v2(void *target, uint64_t source, size_t size, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(target && holding(source, size), INVALID_VALUE);
    stand_in_facts.downloads++;
    return enqueue((Command){COPY, target, (void *)source, size, .addresses = {source}}, stream);
}

int cuMemcpyDtoDAsync_v2(uint64_t target, uint64_t source, size_t size, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(holding(target, size) && holding(source, size), INVALID_VALUE);
    Command copy = {COPY, (void *)target, (void *)source, size, .addresses = {target, source}};
    return enqueue(copy, stream);
}

int cuMemsetD8Async(uint64_t target, unsigned char byte, size_t size, uintptr_t stream) {
    IN_CONTEXT();
    REQUIRE(holding(target, size), INVALID_VALUE);
    return enqueue((Command){FILL, (void *)target, NULL, size, byte, .addresses = {target}}, stream);
}

int cuLaunchKernel(Kernel *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared,
                   uintptr_t stream, void **parameters, void **extra) {
    IN_CONTEXT();
    REQUIRE(function && is_stream(stream), INVALID_HANDLE);
    REQUIRE(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 && !extra, INVALID_VALUE);
    Launch *launch = prepare(function, blocks_x, threads_x, shared, parameters);
    REQUIRE(launch, INVALID_VALUE);
    return enqueue((Command){LAUNCH, .launch = launch}, stream);
}

/* A real context is lost for good after a kernel's fault; tests need to go on. */
void stand_in_recover(void) { memset(sticky, 0, sizeof sticky); }
