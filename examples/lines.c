/* Sends lines of text from one process to another through a channel.
 *
 *   cc examples/lines.c $(pkg-config --cflags --libs cuev) -o lines
 *   ./lines receive & ls | ./lines send
 */
#include <cuev/cuev.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char* const kName = "example/lines";

static void check(cuev_status status) {
  if (status == CUEV_OK) return;
  fprintf(stderr, "%s: %s\n", cuev_status_name(status), cuev_last_error());
  exit(1); /* with the producer still open, the receiver gets CUEV_PEER_LOST */
}

static void send_lines(cuev_client client) {
  const cuev_channel_options options = {.size = sizeof options, .slots = 16};
  cuev_channel channel;
  cuev_producer producer;
  check(cuev_channel_create(client, kName, 4096, CUEV_HOST, &options, &channel));
  check(cuev_channel_producer(channel, &producer));
  check(cuev_producer_wait_for_consumers(producer, 1, CUEV_SECONDS(30)));
  for (;;) {
    cuev_slot slot;
    void* data;
    size_t capacity;
    check(cuev_producer_acquire(producer, CUEV_THREAD, CUEV_FOREVER, &slot));
    check(cuev_slot_data(slot, &data, &capacity, NULL));
    if (fgets(data, (int)capacity, stdin) == NULL) {
      check(cuev_slot_close(slot));
      break;
    }
    check(cuev_slot_publish(slot, CUEV_THREAD, strlen(data), NULL, 0));
  }
  check(cuev_producer_close(producer));
  check(cuev_channel_close(channel));
}

static void receive_lines(cuev_client client) {
  cuev_channel channel;
  cuev_consumer consumer;
  cuev_message message;
  cuev_status status;
  check(cuev_channel_open(client, kName, CUEV_SECONDS(30), NULL, &channel));
  check(cuev_channel_consumer(channel, &consumer));
  while ((status = cuev_consumer_receive(consumer, CUEV_THREAD, CUEV_FOREVER, &message)) !=
         CUEV_END_OF_STREAM) {
    cuev_bytes line;
    check(status);
    check(cuev_message_data(message, &line));
    fwrite(line.data, 1, line.size, stdout);
    check(cuev_message_close(message));
  }
  check(cuev_consumer_close(consumer));
  check(cuev_channel_close(channel));
}

int main(int argc, char** argv) {
  const int sends = argc == 2 && strcmp(argv[1], "send") == 0;
  cuev_client client;
  if (!sends && (argc != 2 || strcmp(argv[1], "receive") != 0)) {
    fputs("usage: lines send|receive\n", stderr);
    return 2;
  }
  check(cuev_connect(NULL, &client));
  (sends ? send_lines : receive_lines)(client);
  check(cuev_client_close(client));
  return 0;
}
