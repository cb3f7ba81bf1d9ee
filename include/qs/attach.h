/* Reading a qs node from another process on its host, through the node's own memory.
 *
 * Link qs::attach, or what `pkg-config qs-attach` gives. The library is for C99 and later, starts
 * no thread and needs only the C library. Its functions keep their meaning for as long as it is
 * called libqs-attach.so.1. The node is a `qs serve --attach-listen`, or has a qs::AttachServer.
 *
 * An absent key, or one whose value the node has in memory, takes no system call. The node is asked
 * for the others. Every answer is what the root held at one index, and for one reader that index
 * never falls within a generation, whatever happens to the node. While the node is away, memory
 * goes on answering with a growing age, and other reads wait for it until their timeout.
 */
#ifndef QS_ATTACH_H_
#define QS_ATTACH_H_

/* NOLINTBEGIN(modernize-*,readability-identifier-naming) */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the functions return. An error is negative, and never stands for an absent key. */
enum {
  QS_FOUND = 1,
  QS_ABSENT = 0,
  QS_OK = 0,
  QS_TOO_SMALL = -1,   /* Call again with at least *size bytes. */
  QS_WOULD_BLOCK = -2, /* Only from the qs_try_ functions: the node must be asked. */
  QS_TIMEOUT = -3,     /* The node is away, frozen or waiting for its replicas. */
  QS_STALE = -4,       /* The data may be older than max_age_ms. */
  QS_UNAVAILABLE = -5, /* The node cannot answer now, as before it has first caught up. */
  QS_INVALID = -6,     /* An argument is wrong or beyond a limit, or there is no such database. */
  QS_DENIED = -7,      /* This user may not connect to the socket. */
  QS_DAMAGED = -8,     /* The mapping, a reply or the node's files. */
  QS_EXHAUSTED = -9    /* Memory, descriptors, or one of the node's limits. */
};

/* The most keys in one call. */
#define QS_MAX_KEYS 4096

/* Threads may share a reader, and a forked child may go on using it. Not for signal handlers. */
typedef struct qs_reader qs_reader;

typedef struct qs_key {
  const void* data;
  size_t size;
} qs_key;

typedef struct qs_value {
  const void* data; /* In the caller's buffer. NULL if the key is absent. */
  size_t size;
  uint64_t index; /* Of the write that set the value. */
} qs_value;

typedef struct qs_position {
  uint64_t generation;
  uint64_t index; /* Every write up to here is readable. */
  /* The data has every write that the root had acknowledged this long ago; -1 if that is unknown.
   * It may be up to 100 ms more than the node itself would say. */
  int64_t age_ms;
  int ready;     /* The node has caught up once, so it serves reads. */
  int in_memory; /* 0 if every read goes to the node, whose layout this library does not know. */
} qs_position;

/* `address` is "unix:PATH", and `database` may be NULL for the default one. Returns QS_OK or an
 * error: QS_UNAVAILABLE, at once, if no node is listening. */
int qs_attach(const char* address, const char* database, qs_reader** out);

/* No other call with this reader may be in progress. NULL is ignored. */
void qs_detach(qs_reader* reader);

/* Sets an option for all later reads. -1 means no limit.
 *   "timeout_ms"  How long a read waits for the node. The default is 5000.
 *   "max_age_ms"  Reads fail with QS_STALE rather than use older data. The default is the node's.
 */
int qs_set_option(qs_reader* reader, const char* name, int64_t value);

/* Copies the key's value into `value`, and sets *size and *index, of the write that set it. Returns
 * QS_FOUND, QS_ABSENT or an error. Unless it is found, the buffer may hold anything afterwards, so
 * it must not overlap the key. In all the reads, `index` may be NULL. */
int qs_get(qs_reader* reader, const void* key, size_t key_size, void* value, size_t capacity,
           size_t* size, uint64_t* index);

/* The same for the first of `keys` that exists, all judged at one index. Sets *position to its
 * place among them. */
int qs_get_first(qs_reader* reader, const qs_key* keys, size_t count, size_t* position, void* value,
                 size_t capacity, size_t* size, uint64_t* index);

/* Reads all the keys at one index, which it puts in *index, and fills one of `values` for each. The
 * values take *size bytes of `buffer`. Returns QS_OK or an error. It is the fastest way to read
 * several keys, since their cache misses overlap. */
int qs_get_many(qs_reader* reader, const qs_key* keys, size_t count, qs_value* values, void* buffer,
                size_t capacity, size_t* size, uint64_t* index);

/* For event loops: the same three, which never wait. After QS_WOULD_BLOCK, have another thread make
 * the ordinary call. That also brings the value into memory, if there is room. */
int qs_try_get(qs_reader* reader, const void* key, size_t key_size, void* value, size_t capacity,
               size_t* size, uint64_t* index);
int qs_try_get_first(qs_reader* reader, const qs_key* keys, size_t count, size_t* position,
                     void* value, size_t capacity, size_t* size, uint64_t* index);
int qs_try_get_many(qs_reader* reader, const qs_key* keys, size_t count, qs_value* values,
                    void* buffer, size_t capacity, size_t* size, uint64_t* index);

/* It works while the node is away, and ignores max_age_ms. */
int qs_get_position(qs_reader* reader, qs_position* out);

/* Waits until the node is ready and every write through `index` is readable. Returns QS_OK, or
 * QS_TIMEOUT after `timeout_ms`, where -1 means no limit. */
int qs_wait_for(qs_reader* reader, uint64_t index, int64_t timeout_ms);

/* The cause of this thread's last error, valid until its next call. */
const char* qs_last_error(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif /* QS_ATTACH_H_ */
