/* Measures how long a cache line takes from one core to another. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

enum { BATCHES = 9, TRIPS = 50 };

static _Alignas(128) atomic_long ball;
static _Alignas(128) atomic_long echo;
static double fastest;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void *serve(void *unused)
{
    long trip = 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = now();
        for (int i = 0; i < TRIPS; i++) {
            atomic_store_explicit(&ball, ++trip, memory_order_release);
            while (atomic_load_explicit(&echo, memory_order_acquire) != trip) {
            }
        }
        double each = (now() - start) / TRIPS / 2;
        fastest = batch == 0 || each < fastest ? each : fastest;
    }
    return unused;
}

static void *reply(void *unused)
{
    for (long trip = 1; trip <= BATCHES * TRIPS; trip++) {
        while (atomic_load_explicit(&ball, memory_order_acquire) != trip) {
        }
        atomic_store_explicit(&echo, trip, memory_order_release);
    }
    return unused;
}

static int start_on(int core, void *(*work)(void *), pthread_t *thread)
{
    pthread_attr_t attributes;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
    int failed = pthread_create(thread, &attributes, work, NULL);
    pthread_attr_destroy(&attributes);
    return failed;
}

/* Nanoseconds one way; negative if the threads could not start. */
double distance(int first_core, int second_core)
{
    pthread_t server, replier;
    ball = echo = 0;
    if (start_on(second_core, reply, &replier) || start_on(first_core, serve, &server)) {
        return -1;
    }
    pthread_join(server, NULL);
    pthread_join(replier, NULL);
    return fastest;
}
