/* cuev's C API, in C99. docs/c.md is its guide, and the C++ headers say more of each call.
 *
 * A call that can fail returns a status, and `cuev_last_error` then says why. A handle that it would have
 * given is null. A handle that is null, closed or of another type gives CUEV_INVALID_ARGUMENT.
 *
 * Threads can share every handle except a slot, a message, an item and a pollable. Do not close one while
 * another thread is in a call on it. Handles can be closed in any order, and closing a null one does nothing.
 */
#ifndef CUEV_CUEV_H
#define CUEV_CUEV_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Later releases may add statuses. */
typedef int cuev_status;
enum {
  CUEV_OK = 0,
  CUEV_ERROR = 1,            /* Any failure that has no status of its own. */
  CUEV_INVALID_ARGUMENT = 2, /* The call cannot work as it was made. */
  CUEV_DAEMON_LOST = 3,      /* The daemon cannot be reached, or has gone. */
  CUEV_NOT_FOUND = 4,        /* No object has that name or token. */
  CUEV_ALREADY_EXISTS = 5,   /* The name is taken. */
  CUEV_TIMEOUT = 6,          /* The time ran out. Nothing changed, so the call can be repeated. */
  CUEV_PEER_LOST = 7,        /* The process that was waited for has died. */
  CUEV_CLOSED = 8,           /* The other side has closed the object. */
  CUEV_LIMIT_EXCEEDED = 9,   /* A limit of the daemon, the driver or the machine is reached. */
  CUEV_END_OF_STREAM = 10,   /* The producers have finished, and nothing is left. */
  CUEV_NOT_COMPLETE = 11,    /* A time was asked of a record that has not completed. */
  CUEV_CUDA_ERROR = 12       /* The CUDA driver is missing, lacks a capability, or failed. */
};

typedef struct cuev_client_st* cuev_client;
typedef struct cuev_event_st* cuev_event;
typedef struct cuev_local_event_st* cuev_local_event;
typedef struct cuev_buffer_st* cuev_buffer;
typedef struct cuev_channel_st* cuev_channel;
typedef struct cuev_producer_st* cuev_producer;
typedef struct cuev_consumer_st* cuev_consumer;
typedef struct cuev_slot_st* cuev_slot;
typedef struct cuev_message_st* cuev_message;
typedef struct cuev_queue_st* cuev_queue;
typedef struct cuev_item_st* cuev_item;
typedef struct cuev_pollable_st* cuev_pollable;

/* A cudaStream_t or a CUstream. Null is the legacy default stream, as in CUDA. */
typedef struct CUstream_st* cuev_stream;

/* In place of a stream: the calling thread. */
#define CUEV_THREAD ((cuev_stream)UINTPTR_MAX)
/* In place of a GPU's number: host memory. */
#define CUEV_HOST (-1)
/* Timeouts are in nanoseconds. With 0 or less a call waits for nothing but the daemon's answer. */
#define CUEV_FOREVER INT64_MAX
/* It evaluates `count` twice. */
#define CUEV_SECONDS(count) ((count) >= 9e9 ? CUEV_FOREVER : (int64_t)((count)*1e9))
/* In place of a ticket: the latest record, or the first if there is none. */
#define CUEV_LATEST UINT64_MAX
/* Room for any token, with its terminator. */
#define CUEV_TOKEN_BYTES 128

/* Options may be null. Otherwise zero them, and set `size` to their sizeof, which lets later releases add
 * fields. A field that is 0 has its default. Each call says which flags it takes. */
#define CUEV_KEEP 0x01U          /* The object and its name stay until `cuev_remove`. */
#define CUEV_EXIST_OK 0x02U      /* If a like object has the name, open it. */
#define CUEV_RECORDER 0x04U      /* Count as a recorder from now, and not from the first record. */
#define CUEV_TIMING 0x08U        /* Allow elapsed times. */
#define CUEV_IPC 0x10U           /* Use CUDA's interprocess events. */
#define CUEV_NEWEST_ONLY 0x20U   /* A channel's consumers get the newest message, and not every one. */
#define CUEV_BY_TOKEN 0x40U      /* The name is a token. */
#define CUEV_BLOCKING_SYNC 0x80U /* A local event's waiter sleeps instead of spinning. */

typedef struct cuev_options {
  size_t size;
  uint64_t flags;
} cuev_options;

typedef struct cuev_connect_options {
  size_t size;
  const char* socket; /* $CUEV_SOCKET, or else the user's default. */
  int64_t timeout;    /* For connecting, and for each request to the daemon. 30 s. */
} cuev_connect_options;

typedef struct cuev_channel_options {
  size_t size;
  uint64_t flags;
  size_t slots;          /* 4 */
  size_t metadata_bytes; /* 1,024 */
} cuev_channel_options;

typedef struct cuev_queue_options {
  size_t size;
  uint64_t flags;
  size_t max_items; /* Any number. */
  size_t max_bytes; /* 8 GiB, if neither limit is given. */
} cuev_queue_options;

/* Bytes in host memory, or on a GPU. */
typedef struct cuev_bytes {
  const void* data;
  size_t size;
  int on_gpu;
} cuev_bytes;

/* The bytes of a cudaIpcEventHandle_t. */
typedef struct cuev_ipc_handle {
  char bytes[64];
} cuev_ipc_handle;

/* ---- The library */

const char* cuev_version(void);
/* Such as "CUEV_TIMEOUT". */
const char* cuev_status_name(cuev_status status);
/* The message of this thread's last failure, until its next one. It is never null. */
const char* cuev_last_error(void);
/* Gives 0 with no driver. Does not start CUDA. */
cuev_status cuev_device_count(int* count);
/* Call it just before `_exit`, which otherwise counts as dying. */
void cuev_prepare_for_exit(void);

/* Starts a daemon if nobody listens. */
cuev_status cuev_connect(const cuev_connect_options* options, cuev_client* client);
/* Frees a name, and ends CUEV_KEEP. */
cuev_status cuev_remove(cuev_client client, const char* name);
cuev_status cuev_client_close(cuev_client client);

/* ---- Shared events
 *
 * With a null name, a create lets the daemon make one up. An open waits for the name to appear, and takes the
 * flag CUEV_BY_TOKEN. What a `_name` call gives lasts until the handle is closed. A `_share` call writes a
 * token, which keeps the object until it is first opened or for 10 minutes. */

/* Both take CUEV_KEEP, CUEV_EXIST_OK, CUEV_RECORDER and CUEV_TIMING. The second makes an ipc event on a GPU.
 */
cuev_status cuev_counter_create(cuev_client client, const char* name, const cuev_options* options,
                                cuev_event* event);
cuev_status cuev_event_create(cuev_client client, const char* name, int device, const cuev_options* options,
                              cuev_event* event);
/* It also takes CUEV_RECORDER. */
cuev_status cuev_event_open(cuev_client client, const char* name, int64_t timeout,
                            const cuev_options* options, cuev_event* event);
/* The record completes after the work now on the stream. `ticket` may be null. */
cuev_status cuev_event_record(cuev_event event, cuev_stream stream, int64_t timeout, uint64_t* ticket);
/* Later work on the stream waits for the ticket. The thread waits only until it has been recorded. */
cuev_status cuev_event_block(cuev_event event, cuev_stream stream, uint64_t ticket, int64_t timeout);
/* The thread waits until the ticket has completed. */
cuev_status cuev_event_synchronize(cuev_event event, uint64_t ticket, int64_t timeout);
cuev_status cuev_event_query(cuev_event event, uint64_t ticket, int* is_complete);
/* Waits for a ticket above `after`, and gives the newest that has completed. */
cuev_status cuev_event_wait_next(cuev_event event, uint64_t after, int64_t timeout, uint64_t* ticket);
/* The newest ticket that has been recorded, and the newest that has completed. */
cuev_status cuev_event_tickets(cuev_event event, uint64_t* issued, uint64_t* completed);
cuev_status cuev_event_elapsed(cuev_event start, uint64_t start_ticket, cuev_event end, uint64_t end_ticket,
                               double* milliseconds);
cuev_status cuev_event_ipc_handle(cuev_event event, cuev_ipc_handle* handle);
cuev_status cuev_event_name(cuev_event event, const char** name);
cuev_status cuev_event_share(cuev_event event, char* token, size_t capacity);
cuev_status cuev_event_close(cuev_event event);
/* Closes it so that waiters get CUEV_PEER_LOST, and not CUEV_CLOSED. `cause` may be null. */
cuev_status cuev_event_abandon(cuev_event event, const char* cause);

/* ---- Local events, which are plain CUDA events and need no daemon */

/* It takes CUEV_TIMING, CUEV_IPC and CUEV_BLOCKING_SYNC, and belongs to the context of its first record. */
cuev_status cuev_local_event_create(const cuev_options* options, cuev_local_event* event);
cuev_status cuev_local_event_open(int device, const cuev_ipc_handle* handle, cuev_local_event* event);
cuev_status cuev_local_event_record(cuev_local_event event, cuev_stream stream);
cuev_status cuev_local_event_block(cuev_local_event event, cuev_stream stream);
cuev_status cuev_local_event_synchronize(cuev_local_event event, int64_t timeout);
cuev_status cuev_local_event_query(cuev_local_event event, int* is_complete);
cuev_status cuev_local_event_elapsed(cuev_local_event start, cuev_local_event end, double* milliseconds);
cuev_status cuev_local_event_ipc_handle(cuev_local_event event, cuev_ipc_handle* handle);
cuev_status cuev_local_event_close(cuev_local_event event);

/* ---- Buffers */

/* It starts zeroed. It takes CUEV_KEEP and CUEV_EXIST_OK. */
cuev_status cuev_buffer_create(cuev_client client, const char* name, size_t bytes, int device,
                               const cuev_options* options, cuev_buffer* buffer);
cuev_status cuev_buffer_open(cuev_client client, const char* name, int64_t timeout,
                             const cuev_options* options, cuev_buffer* buffer);
/* The memory lasts until the handle is closed. For a GPU buffer this starts CUDA. */
cuev_status cuev_buffer_data(cuev_buffer buffer, void** data, size_t* bytes, int* on_gpu);
/* Registers a host buffer with CUDA, for fast copies. */
cuev_status cuev_buffer_pin(cuev_buffer buffer);
cuev_status cuev_buffer_name(cuev_buffer buffer, const char** name);
cuev_status cuev_buffer_share(cuev_buffer buffer, char* token, size_t capacity);
cuev_status cuev_buffer_close(cuev_buffer buffer);

/* ---- Channels */

/* It takes CUEV_KEEP, CUEV_IPC and CUEV_NEWEST_ONLY. */
cuev_status cuev_channel_create(cuev_client client, const char* name, size_t slot_bytes, int device,
                                const cuev_channel_options* options, cuev_channel* channel);
cuev_status cuev_channel_open(cuev_client client, const char* name, int64_t timeout,
                              const cuev_options* options, cuev_channel* channel);
/* Registers a host channel's slots with CUDA. Call it before streams copy to or from them. */
cuev_status cuev_channel_pin(cuev_channel channel);
cuev_status cuev_channel_name(cuev_channel channel, const char** name);
cuev_status cuev_channel_share(cuev_channel channel, char* token, size_t capacity);
cuev_status cuev_channel_close(cuev_channel channel);

cuev_status cuev_channel_producer(cuev_channel channel, cuev_producer* producer);
/* Takes the next slot, for the stream or the thread to fill. */
cuev_status cuev_producer_acquire(cuev_producer producer, cuev_stream stream, int64_t timeout,
                                  cuev_slot* slot);
cuev_status cuev_producer_wait_for_consumers(cuev_producer producer, size_t count, int64_t timeout);
cuev_status cuev_producer_wait_for_delivery(cuev_producer producer, int64_t timeout);
/* Consumers get what was published, and then CUEV_END_OF_STREAM. */
cuev_status cuev_producer_close(cuev_producer producer);
/* The same, but they then get CUEV_PEER_LOST. `cause` may be null. */
cuev_status cuev_producer_abandon(cuev_producer producer, const char* cause);

cuev_status cuev_slot_data(cuev_slot slot, void** data, size_t* bytes, int* on_gpu);
/* Sends the first `bytes` after the work now on the stream. If it succeeds, that closes the slot. */
cuev_status cuev_slot_publish(cuev_slot slot, cuev_stream stream, size_t bytes, const void* metadata,
                              size_t metadata_bytes);
/* Gives it up unpublished. */
cuev_status cuev_slot_close(cuev_slot slot);

cuev_status cuev_channel_consumer(cuev_channel channel, cuev_consumer* consumer);
/* Takes the next message, for the stream or the thread to read. */
cuev_status cuev_consumer_receive(cuev_consumer consumer, cuev_stream stream, int64_t timeout,
                                  cuev_message* message);
/* Waits until a message's data is complete. It gives CUEV_PEER_LOST if that never will be. */
cuev_status cuev_consumer_synchronize(cuev_consumer consumer, uint64_t ticket, int64_t timeout);
cuev_status cuev_consumer_close(cuev_consumer consumer);

cuev_status cuev_message_data(cuev_message message, cuev_bytes* data);
/* Any thread can read it at once. */
cuev_status cuev_message_metadata(cuev_message message, cuev_bytes* metadata);
cuev_status cuev_message_ticket(cuev_message message, uint64_t* ticket);
/* Gives the slot back after the work now on the stream. If it succeeds, that closes the message. */
cuev_status cuev_message_release(cuev_message message, cuev_stream stream);
/* Releases it on the stream that received it. */
cuev_status cuev_message_close(cuev_message message);

/* ---- Queues */

/* Creates it, or opens the one that has the name. It takes CUEV_IPC. */
cuev_status cuev_queue_create(cuev_client client, const char* name, const cuev_queue_options* options,
                              cuev_queue* queue);
cuev_status cuev_queue_open(cuev_client client, const char* name, int64_t timeout,
                            const cuev_options* options, cuev_queue* queue);
/* Copies the parts in as one item. Those on a GPU are copied on the stream, and the thread does not wait for
 * it. */
cuev_status cuev_queue_put(cuev_queue queue, const cuev_bytes* parts, size_t count, cuev_stream stream,
                           int64_t timeout);
cuev_status cuev_queue_get(cuev_queue queue, int64_t timeout, cuev_item* item);
/* The same, but CUEV_END_OF_STREAM once the queue is empty and every producer has finished. */
cuev_status cuev_queue_next(cuev_queue queue, int64_t timeout, cuev_item* item);
/* Says that this holder has no more to put. */
cuev_status cuev_queue_finish(cuev_queue queue);
/* Waits until the GPU data of all that this holder has put is in the queue. */
cuev_status cuev_queue_flush(cuev_queue queue, int64_t timeout);
cuev_status cuev_queue_size(cuev_queue queue, size_t* items);
cuev_status cuev_queue_name(cuev_queue queue, const char** name);
cuev_status cuev_queue_share(cuev_queue queue, char* token, size_t capacity);
cuev_status cuev_queue_close(cuev_queue queue);
/* Closes it so that to the others it is a death. `cause` may be null. */
cuev_status cuev_queue_abandon(cuev_queue queue, const char* cause);

cuev_status cuev_item_parts(cuev_item item, size_t* count);
/* A part, where it lies. Its data is complete. */
cuev_status cuev_item_part(cuev_item item, size_t index, cuev_bytes* part);
/* A copy into host memory has finished when this returns, and one onto a GPU is queued on the stream. */
cuev_status cuev_item_copy(cuev_item item, size_t index, void* target, size_t capacity, int on_gpu,
                           cuev_stream stream);
/* Gives the memory back after the work now on the stream. If it succeeds, that closes the item. */
cuev_status cuev_item_release(cuev_item item, cuev_stream stream);
cuev_status cuev_item_close(cuev_item item);

/* ---- Descriptors for poll, select or epoll
 *
 * One becomes readable when its call would not wait, whether that would succeed or fail, and stays so until
 * it is reset. Then make the call with a timeout of 0. Do not read or close the descriptor. */

/* They stand for synchronize, receive, acquire, get, next and put. */
cuev_status cuev_event_pollable(cuev_event event, uint64_t ticket, cuev_pollable* pollable);
cuev_status cuev_consumer_pollable(cuev_consumer consumer, cuev_stream stream, cuev_pollable* pollable);
cuev_status cuev_producer_pollable(cuev_producer producer, cuev_stream stream, cuev_pollable* pollable);
cuev_status cuev_queue_get_pollable(cuev_queue queue, cuev_pollable* pollable);
cuev_status cuev_queue_next_pollable(cuev_queue queue, cuev_pollable* pollable);
cuev_status cuev_queue_put_pollable(cuev_queue queue, cuev_pollable* pollable);
cuev_status cuev_pollable_fd(cuev_pollable pollable, int* fd);
/* Waits anew for the same call. */
cuev_status cuev_pollable_reset(cuev_pollable pollable);
/* Waits for another ticket, with the same descriptor. */
cuev_status cuev_pollable_reset_to(cuev_pollable pollable, cuev_event event, uint64_t ticket);
cuev_status cuev_pollable_close(cuev_pollable pollable);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
