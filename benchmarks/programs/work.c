/* A known amount of work. Each piece appends "start end cpu", in seconds, to LOG.
 *
 *   work LOG job WAIT CPU WIDTH   sleeps WAIT, then uses CPU in each of WIDTH processes
 *   work LOG keys PAUSE CPU       sleeps PAUSE and uses CPU, for ever; logs only the work
 *   work LOG idle THREADS PAUSE   logs once, when THREADS threads wake every PAUSE, for ever
 *   work LOG exec PROGRAM ARG...  runs a real program and logs the CPU that it used
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void rest(double seconds) {
    if (seconds > 0) usleep(seconds * 1e6);
}

/* Counts from here: the CPU clock survives exec, and a shim's start-up is not work. */
static void burn(double seconds) {
    double end = now(CLOCK_THREAD_CPUTIME_ID) + seconds;
    while (now(CLOCK_THREAD_CPUTIME_ID) < end)
        for (volatile int i = 0; i < 20000; i++) {}
}

static int record(const char *log, double start, double cpu) {
    double end = now(CLOCK_MONOTONIC);
    int fd = open(log, O_WRONLY | O_APPEND | O_CREAT, 0644);
    return dprintf(fd, "%f %f %f\n", start, end, cpu) < 0 || close(fd) < 0;
}

static int job(const char *log, double wait_s, double cpu, int width) {
    double start = now(CLOCK_MONOTONIC);
    rest(wait_s);
    for (int i = 1; i < width; i++) {
        pid_t child = fork();
        if (child < 0) return 1;
        if (child == 0) {
            burn(cpu);
            _exit(0);
        }
    }
    burn(cpu);
    while (wait(NULL) > 0) {}
    return record(log, start, cpu * width);
}

static int keys(const char *log, double pause_s, double cpu) {
    for (;;) {
        /* From when the key falls, so that the wait for a core after waking counts too. */
        double start = now(CLOCK_MONOTONIC) + pause_s;
        rest(pause_s);
        burn(cpu);
        if (record(log, start, cpu)) return 1;
    }
}

static void *doze(void *pause_s) {
    for (;;) rest(*(double *)pause_s);
    return NULL;
}

static int idle(const char *log, int threads, double pause_s) {
    double start = now(CLOCK_MONOTONIC);
    pthread_t thread;
    for (int i = 1; i < threads; i++) {
        if (pthread_create(&thread, NULL, doze, &pause_s)) return 1;
        rest(pause_s / threads); /* so that they do not all wake together */
    }
    if (record(log, start, 0)) return 1;
    doze(&pause_s);
    return 0;
}

static int run(const char *log, char **command) {
    double start = now(CLOCK_MONOTONIC);
    struct rusage used;
    int status;
    if (fork() == 0) {
        execvp(command[0], command);
        _exit(127);
    }
    if (wait3(&status, 0, &used) < 0 || status != 0) return 1;
    return record(log, start, used.ru_utime.tv_sec + used.ru_stime.tv_sec +
                                  (used.ru_utime.tv_usec + used.ru_stime.tv_usec) / 1e6);
}

int main(int argc, char **argv) {
    if (argc == 6 && !strcmp(argv[2], "job"))
        return job(argv[1], atof(argv[3]), atof(argv[4]), atoi(argv[5]));
    if (argc == 5 && !strcmp(argv[2], "keys")) return keys(argv[1], atof(argv[3]), atof(argv[4]));
    if (argc == 5 && !strcmp(argv[2], "idle")) return idle(argv[1], atoi(argv[3]), atof(argv[4]));
    if (argc >= 4 && !strcmp(argv[2], "exec")) return run(argv[1], argv + 3);
    return 2;
}
