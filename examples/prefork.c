/* A pre-fork server in C99, as nginx is: the master attaches once, and its workers inherit the
 * reader. Each worker says whether each KEY exists and how long a read of it takes. */
#define _POSIX_C_SOURCE 200809L

#include <qs/attach.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { kWorkers = 4, kReads = 1000000 };

/* The workers may outnumber the cores, so each counts only the time for which it runs. */
static double cpu_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static int work(int worker, qs_reader* reader, char** keys) {
  for (; *keys != NULL; ++keys) {
    const size_t key_size = strlen(*keys);
    const double start = cpu_nanoseconds();
    int code = QS_ABSENT;
    for (int i = 0; i < kReads && code >= 0; ++i) {
      char value[4096];
      size_t size;
      code = qs_get(reader, *keys, key_size, value, sizeof(value), &size, NULL);
    }
    if (code < 0) {
      fprintf(stderr, "worker %d cannot read %s: %s\n", worker, *keys, qs_last_error());
      return 1;
    }
    printf("worker %d  %3.0f ns  %s is %s\n", worker, (cpu_nanoseconds() - start) / kReads, *keys,
           code == QS_FOUND ? "present" : "absent");
  }
  return 0;
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: example_prefork ATTACH_ADDRESS KEY...\n");
    return 2;
  }
  qs_reader* reader;
  if (qs_attach(argv[1], NULL, &reader) != QS_OK) {
    fprintf(stderr, "%s\n", qs_last_error());
    return 1;
  }
  int failed = 0;
  for (int worker = 1; worker <= kWorkers && !failed; ++worker) {
    const pid_t child = fork();
    if (child == 0) return work(worker, reader, argv + 2);
    if (child < 0) perror("fork");
    failed = child < 0;
  }
  for (int status; wait(&status) > 0;) failed |= status != 0;
  qs_detach(reader);
  return failed;
}
