/*
 * The floor under any software RDMA device: what shared memory and cross-memory attach cost
 * between two processes on this machine.
 *
 * Prints one "name value" line a figure. Latencies are one way, medians.
 */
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

int main(void)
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
		return 0;
	}

	measure_latency(child, shared);
	measure_rate(child, "cma_mops", 8, 1, 1);
	measure_rate(child, "cma_batch16_mops", 8, PIECES_MAX, PIECES_MAX);
	measure_rate(child, "cma_64k_gbit", 65536, 1, 65536 * 8e-3);
	measure_rate(child, "cma_1m_gbit", MIB, 1, MIB * 8e-3);
	kill(child, SIGKILL);
	wait(NULL);
	return 0;
}
