/* Runs a grid on the host, one block at a time, with a coroutine for each thread.

   The lanes of a warp take turns at every store, so a missing atomic loses updates as it would on a
   GPU. Shuffles and barriers wait for their partners, and fail if those never come. */
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "stand_in.h"

enum { WARP = 32, STACK_BYTES = 1 << 20 };
typedef enum { READY, AT_ACTIVEMASK, AT_MATCH, AT_SHUFFLE, AT_BARRIER, DONE } State;

typedef struct {
    jmp_buf place;
    State state;
    void *site;
    uint32_t mask, partner, received;
    uint64_t offered;
} Thread;

static Thread threads[MOST_THREADS], *running;
static jmp_buf scheduler;
static Launch *grid;
static unsigned block, created;
static int fault;

static void pause_as(State state) {
    running->state = state;
    if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

static void thread_main(void) {
    for (;;) {
        pause_as(DONE);
        grid->kernel(grid->parameters);
    }
}

static void create(Thread *thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, thread_main, 0);
    running = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(Thread *thread) {
    running = thread;
    if (!_setjmp(scheduler)) _longjmp(thread->place, 1);
}

static uint32_t lanes_at(Thread *warp, unsigned lanes, State state, void *site) {
    uint32_t mask = 0;
    for (unsigned k = 0; k < lanes; k++)
        mask |= (uint32_t)(warp[k].state == state && warp[k].site == site) << k;
    return mask;
}

/* Complete the operation at which `first` waits, if all the lanes that it names have come. */
static int exchange(Thread *warp, unsigned lanes, Thread *first) {
    State state = first->state;
    uint32_t here = lanes_at(warp, lanes, state, first->site);
    uint32_t mask = state == AT_ACTIVEMASK ? here : first->mask;
    if ((here & mask) != mask || !(mask >> (first - warp) & 1)) return 0;
    for (unsigned k = 0; k < lanes; k++) {
        if (!(mask >> k & 1)) continue;
        uint32_t equal = 0;
        for (unsigned j = 0; state == AT_MATCH && j < lanes; j++)
            equal |= (uint32_t)(warp[j].offered == warp[k].offered) << j;
        if (state == AT_SHUFFLE && !(mask >> warp[k].partner & 1)) fault = LAUNCH_FAILED;
        warp[k].received = state == AT_SHUFFLE ? (uint32_t)warp[warp[k].partner].offered
                           : state == AT_MATCH ? equal & mask
                                               : mask;
        warp[k].state = READY;
    }
    return 1;
}

static int step_warp(Thread *warp, unsigned lanes) {
    int moved = 0;
    for (unsigned k = 0; k < lanes && !fault; k++)
        if (warp[k].state == READY) resume(&warp[k]), moved = 1;
    for (State state = AT_SHUFFLE; !moved && state >= AT_ACTIVEMASK; state--)
        for (unsigned k = 0; k < lanes; k++)
            if (warp[k].state == state) moved |= exchange(warp, lanes, &warp[k]);
    return moved && !fault;
}

static void run_block(unsigned count) {
    for (unsigned waiting = count; waiting == count && !fault;) {
        for (unsigned k = 0; k < count; k++) threads[k].state = READY;
        for (unsigned first = 0; first < count; first += WARP)
            while (step_warp(threads + first, count - first < WARP ? count - first : WARP)) {}
        unsigned done = waiting = 0;
        for (unsigned k = 0; k < count; k++) {
            waiting += threads[k].state == AT_BARRIER;
            done += threads[k].state == DONE;
        }
        if (!fault && waiting != count && done != count) fault = LAUNCH_FAILED;
    }
}

int run_grid(Launch *launch) {
    while (created < launch->threads) create(&threads[created++]);
    grid = launch;
    fault = SUCCESS;
    for (block = launch->blocks; block-- && !fault;) run_block(launch->threads);
    if (fault) created = 0; /* Some threads have stopped in the middle of the kernel. */
    return fault;
}

static uint32_t meet(State state, void *site, uint32_t mask, uint64_t offered) {
    running->site = site;
    running->mask = mask;
    running->offered = offered;
    pause_as(state);
    return running->received;
}

/* The intrinsics, under LLVM's names with underscores for dots. */

uint32_t nvvm_read_ptx_sreg_tid_x(void) { return running - threads; }

uint32_t nvvm_read_ptx_sreg_ctaid_x(void) { return block; }

uint32_t nvvm_activemask(void) { return meet(AT_ACTIVEMASK, __builtin_return_address(0), 0, 0); }

uint32_t nvvm_match_any_sync_i64(uint32_t mask, uint64_t value) {
    return meet(AT_MATCH, 0, mask, value);
}

uint32_t nvvm_shfl_sync_bfly_i32(uint32_t mask, uint32_t value, uint32_t flipped, uint32_t last) {
    uint32_t lane = (running - threads) % WARP;
    running->partner = (lane ^ flipped) <= last ? lane ^ flipped : lane;
    return meet(AT_SHUFFLE, 0, mask, value);
}

void nvvm_barrier_cta_sync_aligned_all(uint32_t barrier) { meet(AT_BARRIER, 0, barrier, 0); }

/* Calls that the loader puts before each access to global memory. */

void before_load(uint64_t address, uint64_t size) {
    for (Span *span = grid->reachable; span < grid->reachable + grid->spans; span++)
        if (address - span->start <= span->size - size && address % size == 0) return;
    fault = ILLEGAL_ADDRESS;
    pause_as(DONE);
}

void before_store(uint64_t address, uint64_t size) {
    before_load(address, size);
    if (grid->threads > 1) pause_as(READY);
}

void before_atomicrmw(uint64_t address, uint64_t size) {
    before_load(address, size);
    stand_in_facts.atomics++;
}
