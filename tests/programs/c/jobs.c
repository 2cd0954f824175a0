/*
 * Traffic that goes on in a thread while the test stops and kills processes: a stream of random
 * requests, or a sink that checks every SEND of such streams. A peer runs one job at a time.
 */
#include "peer.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define JOB_LIMIT_MS 600000
#define SENDERS_MAX 1024
#define WINDOW 4
#define NAP_MS 20

/* Starts each SEND. The rest of it repeats one byte that depends on these. */
struct header {
	uint32_t sender;
	uint32_t sequence;
	uint32_t bytes;
};

struct stream {
	uint32_t sender; /* Also seeds the choice of requests. */
	uint64_t opcodes; /* A bit for each enum ibv_wr_opcode to choose from. */
	uint64_t count; /* 0 goes on until told to finish. */
	uint64_t remote; /* Where WRITEs and READs go. */
	uint64_t counter; /* The remote word that atomics add to. */
	uint32_t rkey;
	_Atomic uint64_t completed, sends, adds;
	_Atomic uint64_t fetched_sum; /* Of the values that the adds found. */
	_Atomic uint64_t status; /* The first that was not success. It ends the stream. */
};

struct sink {
	bool sleeps;
	_Atomic uint64_t next_sequence[SENDERS_MAX];
	_Atomic uint64_t received, failed, corrupt;
	_Atomic uint64_t out_of_sequence; /* A sender's message was lost, repeated or overtaken. */
	_Atomic uint64_t found_empty; /* How often the CQ had nothing. */
	_Atomic uint64_t overslept; /* An entry came to the armed CQ, and no event. */
};

/* The main thread sets this up before the job's thread starts, and then reads only the atomics. */
static struct {
	pthread_t thread;
	const struct connection *connection;
	uint32_t slot_bytes; /* The memory starts with one such slot for each request in flight. */
	uint64_t deadline_ms;
	atomic_bool finishing;
	struct stream stream;
	struct sink sink;
} job;

static bool job_goes_on(void)
{
	return !job.finishing && now_ms() < job.deadline_ms;
}

static uint8_t body_byte(struct header header)
{
	return header.sender * 37 + header.sequence;
}

/* A third each for tiny, small and any messages: the device moves each kind differently. */
static uint32_t random_length(unsigned int *seed)
{
	const uint32_t limits[] = { 64, 4096, job.slot_bytes };
	uint32_t limit = limits[rand_r(seed) % 3];

	if (limit > job.slot_bytes)
		limit = job.slot_bytes;
	return sizeof(struct header) + rand_r(seed) % (limit - sizeof(struct header) + 1);
}

static void stream_post(uint64_t slot, unsigned int *seed, uint32_t *sequence)
{
	const struct stream *stream = &job.stream;
	struct transfer transfer = { .offset = slot * job.slot_bytes,
				     .bytes = random_length(seed),
				     .remote = stream->remote,
				     .rkey = stream->rkey };

	do
		transfer.opcode = rand_r(seed) % (IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
	while (!(stream->opcodes >> transfer.opcode & 1));

	if (transfer.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		transfer.bytes = sizeof(uint64_t);
		transfer.remote = stream->counter;
	} else if (transfer.opcode == IBV_WR_SEND) {
		struct header header = { stream->sender, (*sequence)++, transfer.bytes };

		memset(peer.memory + transfer.offset, body_byte(header), transfer.bytes);
		memcpy(peer.memory + transfer.offset, &header, sizeof(header));
	}
	require(transfer_post(job.connection, transfer, 1) == 0);
}

static void stream_complete(void)
{
	struct stream *stream = &job.stream;
	struct ibv_wc wc;
	uint64_t fetched;

	require(completion_wait(peer.send_cq, &wc, PATIENCE_MS) == 1);
	if (wc.status != IBV_WC_SUCCESS) {
		if (!stream->status)
			stream->status = wc.status;
		return;
	}
	if (wc.opcode == IBV_WC_FETCH_ADD) {
		memcpy(&fetched, peer.memory + wc.wr_id, sizeof(fetched));
		stream->fetched_sum += fetched;
		stream->adds++;
	}
	stream->sends += wc.opcode == IBV_WC_SEND;
	stream->completed++;
}

static void *stream_run(void *unused)
{
	const struct stream *stream = &job.stream;
	unsigned int seed = stream->sender;
	uint32_t sequence = 0;
	uint64_t posted = 0;
	int in_flight = 0;

	while (!stream->status && (stream->count ? posted < stream->count : job_goes_on())) {
		stream_post(posted++ % WINDOW, &seed, &sequence);
		if (++in_flight == WINDOW) {
			stream_complete();
			in_flight--;
		}
	}
	while (in_flight-- > 0)
		stream_complete();
	return unused;
}

static void sink_check(const struct ibv_wc *wc)
{
	struct sink *sink = &job.sink;
	uint32_t skipped = job.connection && job.connection->ah ? GRH_BYTES : 0;
	const uint8_t *message = peer.memory + wc->wr_id + skipped;
	struct header header;

	memcpy(&header, message, sizeof(header));
	if (header.sender >= SENDERS_MAX || header.bytes < sizeof(header) ||
	    header.bytes != wc->byte_len - skipped ||
	    !all_bytes_are(message + sizeof(header), header.bytes - sizeof(header),
			   body_byte(header))) {
		sink->corrupt++;
		return;
	}
	sink->out_of_sequence += header.sequence != sink->next_sequence[header.sender];
	sink->next_sequence[header.sender] = header.sequence + 1;
	sink->received++;
}

/* Checks and reposts one receive. Returns false if the CQ was empty. */
static bool sink_take(void)
{
	struct sink *sink = &job.sink;
	struct ibv_wc wc;
	int polled = ibv_poll_cq(peer.receive_cq, 1, &wc);

	require(polled >= 0);
	if (polled == 0) {
		sink->found_empty++;
		return false;
	}
	if (wc.status == IBV_WC_SUCCESS)
		sink_check(&wc);
	else
		sink->failed++;
	require(receive_post(job.connection, wc.wr_id, job.slot_bytes) == 0);
	return true;
}

/*
 * Arms, drains and sleeps, as an event-driven program does. Unlike one, it looks at the CQ after
 * each nap: an entry found there came after the arming, so its event must follow.
 */
static void sink_sleep(void)
{
	require(ibv_req_notify_cq(peer.receive_cq, 0) == 0);
	while (sink_take())
		continue;
	while (!channel_wait(NAP_MS)) {
		if (sink_take()) {
			job.sink.overslept += !channel_wait(PATIENCE_MS / 2);
			return;
		}
		if (!job_goes_on())
			return;
	}
}

/* Always ends with a whole pass, so that what came before "finish" is counted. */
static void *sink_run(void *unused)
{
	bool last;

	do {
		last = !job_goes_on();
		if (job.sink.sleeps)
			sink_sleep();
		while (!job.sink.sleeps && sink_take())
			continue;
		sched_yield();
	} while (!last);
	return unused;
}

static void job_prepare(void)
{
	memset(&job, 0, sizeof(job));
	job.connection = argument("qp") ? named_connection() : NULL;
	job.slot_bytes = argument("slot_bytes");
	job.deadline_ms = now_ms() + JOB_LIMIT_MS;
}

static int stream_start(void)
{
	job_prepare();
	job.stream.sender = argument("sender");
	job.stream.opcodes = argument("opcodes");
	job.stream.count = argument("count");
	job.stream.remote = argument("remote");
	job.stream.counter = argument("counter");
	job.stream.rkey = argument("rkey");
	require(job.stream.opcodes && (size_t)WINDOW * job.slot_bytes <= peer.memory_bytes);
	return pthread_create(&job.thread, NULL, stream_run, NULL);
}

/* Fills the receive queue, which must be empty. It is full again when the job has finished. */
static int sink_start(void)
{
	job_prepare();
	job.sink.sleeps = argument("sleeps");
	for (uint64_t i = 0; i < argument("depth"); i++)
		require(receive_post(job.connection, i * job.slot_bytes, job.slot_bytes) == 0);
	return pthread_create(&job.thread, NULL, sink_run, NULL);
}

static int job_report(void)
{
	if (job.stream.opcodes) {
		answer("completed", job.stream.completed);
		answer("sends", job.stream.sends);
		answer("adds", job.stream.adds);
		answer("fetched_sum", job.stream.fetched_sum);
		answer("status", job.stream.status);
		return 0;
	}
	answer("received", job.sink.received);
	answer("from_sender", job.sink.next_sequence[argument("sender") % SENDERS_MAX]);
	answer("failed", job.sink.failed);
	answer("corrupt", job.sink.corrupt);
	answer("out_of_sequence", job.sink.out_of_sequence);
	answer("found_empty", job.sink.found_empty);
	answer("overslept", job.sink.overslept);
	return 0;
}

/* A stream with a count runs to its end first. */
static int job_finish(void)
{
	job.finishing = true;
	require(pthread_join(job.thread, NULL) == 0);
	return job_report();
}

const struct command job_commands[] = {
	{ "stream", stream_start },
	{ "sink", sink_start },
	{ "report", job_report },
	{ "finish", job_finish },
	{ 0 },
};
