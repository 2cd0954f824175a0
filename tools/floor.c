/*
 * The floor under any software RDMA device: what this machine's bare mechanisms cost.
 *
 *   floor local          shared memory and cross-memory attach, between two processes
 *   floor udp-server     answers the next `floor udp`
 *   floor udp ADDRESS    busy-polled UDP round trips, then a stream of segmented bursts
 *
 * Prints one "name value" line a figure. Latencies are one way, medians.
 */
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define ROUNDS 20000
#define COPIES 2000
#define PIECES_MAX 16
#define MIB (1 << 20)
#define LIMIT_S 60

#define UDP_PORT 47910
#define SMALL_BYTES 32
#define BURSTS 20000
#define BURSTS_IN_FLIGHT 3

/* A burst is of RoCE packets at path MTU 1024. */
#define PAYLOAD_BYTES 1024
#define SEGMENT_BYTES (12 + PAYLOAD_BYTES + 4)
#define SEGMENTS 60
#define BURST_BYTES (SEGMENTS * SEGMENT_BYTES)

/* Words of the shared page, far enough apart that no prefetcher pairs them. */
#define PING 0
#define PONG 64

static double samples[ROUNDS];
static _Alignas(4096) char source[MIB], target[MIB];
static _Atomic long inbox;

static void die(const char *call)
{
	perror(call);
	exit(1);
}

static double now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b)
{
	double left = *(const double *)a;
	double right = *(const double *)b;

	return (left > right) - (left < right);
}

static double median(int count)
{
	qsort(samples, count, sizeof(*samples), ascending);
	return samples[count / 2];
}

static void put(pid_t peer, void *to, void *from, size_t bytes, size_t pieces)
{
	struct iovec local = { from, bytes * pieces };
	struct iovec remote[PIECES_MAX];

	for (size_t i = 0; i < pieces; i++)
		remote[i] = (struct iovec){ (char *)to + i * 64, bytes };
	if (process_vm_writev(peer, &local, 1, remote, pieces, 0) < 0)
		die("process_vm_writev");
}

static void spin_until(const _Atomic long *word, long value)
{
	while (*word != value)
		continue;
}

static void echo(pid_t parent, _Atomic long *shared)
{
	for (long i = 1; i <= ROUNDS; i++) {
		spin_until(&shared[PING], i);
		shared[PONG] = i;
	}
	for (long i = 1; i <= ROUNDS; i++) {
		spin_until(&inbox, i);
		put(parent, (void *)&inbox, &i, sizeof(i), 1);
	}
}

static void measure_latency(pid_t child, _Atomic long *shared)
{
	for (long i = 1; i <= ROUNDS; i++) {
		double start = now_us();

		shared[PING] = i;
		spin_until(&shared[PONG], i);
		samples[i - 1] = (now_us() - start) / 2;
	}
	printf("shm_us %.3f\n", median(ROUNDS));

	for (long i = 1; i <= ROUNDS; i++) {
		double start = now_us();

		put(child, (void *)&inbox, &i, sizeof(i), 1);
		spin_until(&inbox, i);
		samples[i - 1] = (now_us() - start) / 2;
	}
	printf("cma_us %.3f\n", median(ROUNDS));
}

/* @scale turns calls a microsecond into the unit that ends @name. */
static void measure_rate(pid_t child, const char *name, size_t bytes, size_t pieces, double scale)
{
	for (int i = 0; i < COPIES; i++) {
		double start = now_us();

		put(child, target, source, bytes, pieces);
		samples[i] = now_us() - start;
	}
	printf("%s %.2f\n", name, scale / median(COPIES));
}

static void measure_local(void)
{
	_Atomic long *shared =
		mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t parent = getpid();

	if (shared == MAP_FAILED)
		die("mmap");

	pid_t child = fork();

	if (child < 0)
		die("fork");
	alarm(LIMIT_S); /* Each side spins, and would do so for ever if the other failed. */
	memset(source, 1, MIB);
	memset(target, 2, MIB);
	if (child == 0) {
		echo(parent, shared);
		pause();
		return;
	}

	measure_latency(child, shared);
	measure_rate(child, "cma_mops", 8, 1, 1);
	measure_rate(child, "cma_batch16_mops", 8, PIECES_MAX, PIECES_MAX);
	measure_rate(child, "cma_64k_gbit", 65536, 1, 65536 * 8e-3);
	measure_rate(child, "cma_1m_gbit", MIB, 1, MIB * 8e-3);
	kill(child, SIGKILL);
	wait(NULL);
}

static void set_option(int fd, int level, int name, int value)
{
	if (setsockopt(fd, level, name, &value, sizeof(value)))
		die("setsockopt");
}

static int udp_open(void)
{
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	set_option(fd, SOL_UDP, UDP_GRO, 1);
	set_option(fd, SOL_SOCKET, SO_RCVBUF, 4 * MIB);
	alarm(LIMIT_S); /* Nothing is sent again, so a lost datagram would leave both spinning. */
	return fd;
}

static void udp_send(int fd, size_t bytes, const struct sockaddr_in *to)
{
	if (sendto(fd, source, bytes, 0, (const void *)to, sizeof(*to)) < 0)
		die("sendto");
}

static long udp_spin(int fd, struct sockaddr_in *from)
{
	socklen_t length = sizeof(*from);
	long bytes;

	while ((bytes = recvfrom(fd, target, MIB, MSG_DONTWAIT, (void *)from, &length)) < 0)
		continue;
	return bytes;
}

static void serve_udp(void)
{
	struct sockaddr_in peer = { .sin_family = AF_INET, .sin_port = htons(UDP_PORT) };
	int fd = udp_open();
	long owed_bytes = 0;

	if (bind(fd, (void *)&peer, sizeof(peer)))
		die("bind");
	for (int round = 0; round < ROUNDS + BURSTS; round++) {
		owed_bytes += round < ROUNDS ? SMALL_BYTES : BURST_BYTES;
		while (owed_bytes > 0)
			owed_bytes -= udp_spin(fd, &peer);
		udp_send(fd, SMALL_BYTES, &peer);
	}
}

static void measure_udp(struct in_addr server)
{
	struct sockaddr_in peer = { .sin_family = AF_INET,
				    .sin_port = htons(UDP_PORT),
				    .sin_addr = server };
	int fd = udp_open();

	for (int i = 0; i < ROUNDS; i++) {
		double start = now_us();

		udp_send(fd, SMALL_BYTES, &peer);
		udp_spin(fd, &peer);
		samples[i] = (now_us() - start) / 2;
	}
	printf("udp_us %.3f\n", median(ROUNDS));
	set_option(fd, SOL_UDP, UDP_SEGMENT, SEGMENT_BYTES);

	double start = now_us();

	for (long sent = 0, answered = 0; answered < BURSTS;) {
		for (; sent < BURSTS && sent - answered < BURSTS_IN_FLIGHT; sent++)
			udp_send(fd, BURST_BYTES, &peer);
		answered += udp_spin(fd, &peer) / SMALL_BYTES;
	}
	printf("udp_stream_gbit %.2f\n",
	       8e-3 * PAYLOAD_BYTES * SEGMENTS * BURSTS / (now_us() - start));
}

int main(int argc, char **argv)
{
	struct in_addr server;

	if (argc == 2 && strcmp(argv[1], "local") == 0) {
		measure_local();
	} else if (argc == 2 && strcmp(argv[1], "udp-server") == 0) {
		serve_udp();
	} else if (argc == 3 && strcmp(argv[1], "udp") == 0 && inet_aton(argv[2], &server)) {
		measure_udp(server);
	} else {
		fputs("usage: floor local | udp-server | udp ADDRESS\n", stderr);
		return 2;
	}
	return 0;
}
