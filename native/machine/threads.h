/* Runs an instruction, alone or shared among a crew of threads.
 *
 * The calling thread takes every part that no helper has begun, so it never waits for one that is asleep or has
 * lost its core. No part shares a result with another, so results do not depend on the number of threads. */
#include <Python.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { MOST_THREADS = 64 };
#define SPIN_SECONDS 3e-4 /* how long a helper looks for work before it sleeps */

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Runs one of `parts` parts of an instruction. Returns 1 if a check failed. */
static inline int run_part(const Instruction *op, int part, int parts) {
    char *p[OPERANDS];
    Size cut[AXES];
    const Size *shape = op->shape;
    for (int o = 0; o < op->operands; o++) p[o] = op->operand[o].data;
    if (parts > 1) {
        const Size size = shape[op->split], unit = size >= 32 * parts ? 16 : 1, units = (size + unit - 1) / unit;
        const Size begin = units * part / parts * unit, end = LESSER(units * (part + 1) / parts * unit, size);
        if (begin == end) return 0;
        shape = memcpy(cut, shape, sizeof cut);
        cut[op->split] = end - begin;
        for (int o = 0; o < op->operands; o++) p[o] += begin * STRIDE(o, op->split) * op->operand[o].itemsize;
    }
    if (op->axes <= op->inner) return op->kernel(op, shape, p);
    for (Size place[AXES] = {0};;) {
        if (op->kernel(op, shape, p)) return 1;
        int axis = op->inner;
        for (; axis < op->axes && ++place[axis] == shape[axis]; axis++) {
            place[axis] = 0;
            for (int o = 0; o < op->operands; o++) p[o] -= (shape[axis] - 1) * STRIDE(o, axis) * op->operand[o].itemsize;
        }
        if (axis == op->axes) return 0;
        for (int o = 0; o < op->operands; o++) p[o] += STRIDE(o, axis) * op->operand[o].itemsize;
    }
}

typedef struct Crew Crew;

/* Helper i is offered part i of each instruction, so that rows stay in one core's cache from layer to layer. */
typedef struct {
    _Atomic(const Instruction *) offered;
    Crew *crew;
    char apart[128]; /* keeps helpers off each other's cache lines */
} Helper;

struct Crew {
    Helper helper[MOST_THREADS]; /* The first stands for the calling thread. */
    int size;
    atomic_int unfinished, failed, asleep, ending, running;
    pthread_mutex_t lock;
    pthread_cond_t wake;
};

static void take_part(Crew *crew, int part) {
    const Instruction *op = atomic_exchange(&crew->helper[part].offered, NULL);
    if (!op) return;
    if (run_part(op, part, LESSER(op->parts, crew->size))) crew->failed = 1;
    crew->unfinished--;
}

/* Waits a moment. Now and then it offers the core to any other process that wants it. */
static inline void relax(int spins) {
    if (spins % 256 == 255) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void help(void *argument) {
    Helper *self = argument;
    Crew *crew = self->crew;
    while (!crew->ending) {
        const double until = seconds_now() + SPIN_SECONDS;
        for (int spins = 0; !self->offered && (spins % 64 || seconds_now() < until); spins++) relax(spins);
        if (!self->offered) {
            pthread_mutex_lock(&crew->lock);
            crew->asleep++;
            if (!self->offered && !crew->ending) pthread_cond_wait(&crew->wake, &crew->lock);
            crew->asleep--;
            pthread_mutex_unlock(&crew->lock);
        }
        take_part(crew, (int)(self - crew->helper));
    }
    crew->running--;
}

static void wake_helpers(Crew *crew) {
    pthread_mutex_lock(&crew->lock);
    pthread_cond_broadcast(&crew->wake);
    pthread_mutex_unlock(&crew->lock);
}

/* Starts helpers in a zeroed crew, until it has `size` threads or the system gives no more.
 * Python starts them, since a wheel that called pthread_create itself would need a recent glibc. */
static void start_crew(Crew *crew, int size) {
    sigset_t all, before;
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->wake, NULL);
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before); /* Signals are for Python's threads. */
    for (crew->size = 1; crew->size < LESSER(size, MOST_THREADS); crew->size++) {
        Helper *helper = &crew->helper[crew->size];
        helper->crew = crew;
        if (PyThread_start_new_thread(help, helper) == PYTHREAD_INVALID_THREAD_ID) break;
    }
    crew->running = crew->size - 1;
    sigprocmask(SIG_SETMASK, &before, NULL);
}

static void end_crew(Crew *crew) {
    crew->ending = 1;
    wake_helpers(crew);
    while (crew->running) sched_yield();
}

/* Runs an instruction, on the crew if there is one. Returns 1 if a check failed. */
static inline int run_instruction(const Instruction *op, Crew *crew) {
    const int parts = crew ? LESSER(op->parts, crew->size) : 1;
    if (parts == 1) return run_part(op, 0, 1);
    crew->unfinished = parts - 1;
    for (int part = 1; part < parts; part++) crew->helper[part].offered = op;
    if (crew->asleep) wake_helpers(crew);
    const int failed = run_part(op, 0, parts);
    for (int part = 1; part < parts; part++) take_part(crew, part);
    for (int spins = 0; crew->unfinished; spins++) relax(spins);
    return atomic_exchange(&crew->failed, 0) | failed;
}

/* Instructions that one thread runs in order, while another runs some that are independent of them. */
typedef struct {
    const Instruction *first;
    Size count;
    double *seconds; /* where to add each one's time, or NULL */
} Strand;

static int run_strands(const Instruction *op, const Size *n, char *const *p) {
    for (const Strand *strand = (const Strand *)p[0], *end = strand + n[0]; strand < end; strand++)
        for (Size i = 0; i < strand->count; i++) {
            const double began = strand->seconds ? seconds_now() : 0;
            if (run_part(strand->first + i, 0, 1)) return 1;
            if (strand->seconds) strand->seconds[i] += seconds_now() - began;
        }
    return 0;
}

/* Runs two strands as the two parts of one instruction. Returns 1 if a check failed. */
static int run_fork(Strand strands[2], Crew *crew) {
    const Instruction fork = {
        .kernel = run_strands, .axes = 1, .inner = 1, .operands = 1, .parts = 2, .shape = {2},
        .operand = {{.data = (char *)strands, .itemsize = sizeof(Strand), .stride = {1}}},
    };
    return run_instruction(&fork, crew);
}
