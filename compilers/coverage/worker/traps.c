/* One-shot breakpoints. The first time that a block runs, it is marked and gets its byte back. */

#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { INT3 = 0xCC, WANTED = 0, REACHED = 2 };

typedef struct Library {
  uint8_t *base;
  const uint32_t *blocks; /* ascending offsets from `base` */
  size_t count, first;    /* `first` is the number of its first block among all sites */
  uint8_t *original, *armed;
  struct Library *next;
} Library;

static Library *libraries;
static uint8_t *volatile marks; /* a byte for each site, or NULL between jobs */

static void on_trap(int number, siginfo_t *info, void *context) {
  greg_t *rip = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  uint8_t *address = (uint8_t *)*rip - 1;
  for (Library *library = libraries; library && info->si_code > 0; library = library->next) {
    size_t low = 0, high = library->count;
    while (high - low > 1) {
      size_t middle = (low + high) / 2;
      *(library->base + library->blocks[middle] <= address ? &low : &high) = middle;
    }
    if (library->base + library->blocks[low] == address && library->original[low] != INT3) {
      *address = library->original[low];
      library->armed[low] = 0;
      uint8_t *now = marks;
      if (now) now[library->first + low] = REACHED;
      --*rip;
      return;
    }
  }
  signal(number, SIG_DFL); /* It is not ours, so it ends the process as it would have. */
  raise(number);
}

/* Make a library's code writable, in this process alone. Returns 0, or -1 with errno. */
int add_library(uint8_t *base, const uint32_t *blocks, size_t count, size_t first) {
  uint8_t *start = base + blocks[0] - blocks[0] % getpagesize();
  size_t size = base + blocks[count - 1] + 1 - start;
  Library *library = malloc(sizeof *library);
  uint8_t *bytes = calloc(2, count);
  if (!library || !bytes || mprotect(start, size, PROT_READ | PROT_WRITE | PROT_EXEC)) return -1;
  for (size_t i = 0; i < count; i++) bytes[i] = base[blocks[i]];
  *library = (Library){base, blocks, count, first, bytes, bytes + count, libraries};
  libraries = library;
  struct sigaction action = {.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  return sigaction(SIGTRAP, &action, NULL);
}

/* Watch the blocks that are WANTED in `sites`, and mark there those that run. NULL stops it. */
void watch(uint8_t *sites) {
  for (Library *library = libraries; library && sites; library = library->next)
    for (size_t i = 0; i < library->count; i++)
      if (!(library->armed[i] | (sites[library->first + i] != WANTED))) {
        library->armed[i] = 1;
        library->base[library->blocks[i]] = INT3;
      }
  marks = sites;
}
