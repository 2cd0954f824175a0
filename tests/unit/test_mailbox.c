/* Mail between a process and its agent, which may be of another version. */

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "carrier/mailbox.h"
#include "unit.h"

static const struct mail_body sample = { .type = MAIL_PEER, .process = 7, .handle = UINT64_MAX };
static int ends[2];

static int open_ends(void **state)
{
	return socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends);
}

static int close_ends(void **state)
{
	close(ends[0]);
	return close(ends[1]);
}

/* Sends the sample, cut or padded to @length and ending in @last, with one end of a pipe. */
static void expect_outcome(size_t length, uint8_t last, int error)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	uint8_t bytes[4096] = { 0 };
	struct iovec body = { bytes, length };
	struct msghdr message = { .msg_iov = &body,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	struct cmsghdr header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
	struct mail mail;
	int pipe_ends[2];

	assert_int_equal(pipe(pipe_ends), 0);
	memcpy(control, &header, sizeof(header));
	memcpy(control + CMSG_LEN(0), &pipe_ends[1], sizeof(int));
	memcpy(bytes, &sample, sizeof(sample));
	bytes[length - 1] = last;
	assert_int_equal(sendmsg(ends[0], &message, 0), length);
	close(pipe_ends[1]);

	assert_int_equal(mail_receive(ends[1], &mail), error);
	assert_int_equal(mail.fd_count, !error);
	if (!error) {
		assert_memory_equal(&mail.body, &sample, sizeof(sample));
		mail_close(&mail);
	}
	/* No writing end has leaked. Whoever reads /proc/PID/fdinfo keeps one for a moment. */
	assert_int_equal(poll(&(struct pollfd){ .fd = pipe_ends[0] }, 1, 10000), 1);
	close(pipe_ends[0]);
}

static void test_a_short_or_huge_body_is_invalid_and_spoils_no_other(void **state)
{
	expect_outcome(1, 0, -EINVAL);
	expect_outcome(sizeof(sample) - 1, 0, -EINVAL);
	expect_outcome(513, 0, -EINVAL);
	expect_outcome(4096, 0, -EINVAL);
	expect_outcome(sizeof(sample), 0, 0);
}

static void test_a_longer_body_is_accepted_only_if_the_rest_is_zero(void **state)
{
	for (size_t length = sizeof(sample) + 1; length <= 512; length++) {
		expect_outcome(length, 0, 0);
		expect_outcome(length, 1, -EOPNOTSUPP);
	}
}

static void send_counters(unsigned int count)
{
	struct mail mail = { .body = sample, .fd_count = count };

	for (unsigned int i = 0; i < count; i++)
		mail.fds[i] = eventfd(i + 1, EFD_NONBLOCK);
	assert_int_equal(mail_send(ends[0], &mail), 0);
	for (unsigned int i = 0; i < count; i++)
		close(mail.fds[i]);
}

static void test_descriptors_arrive_in_order_and_close_on_exec(void **state)
{
	for (unsigned int count = 0; count <= MEMBER_FDS; count++) {
		struct mail mail;
		eventfd_t value;

		send_counters(count);
		assert_int_equal(mail_receive(ends[1], &mail), 0);
		assert_memory_equal(&mail.body, &sample, sizeof(sample));
		assert_int_equal(mail.fd_count, count);
		for (unsigned int i = 0; i < count; i++) {
			assert_int_equal(fcntl(mail.fds[i], F_GETFD), FD_CLOEXEC);
			assert_int_equal(eventfd_read(mail.fds[i], &value), 0);
			assert_int_equal(value, i + 1);
		}
		mail_close(&mail);
	}
}

static void test_descriptors_that_do_not_all_fit_are_all_closed(void **state)
{
	int lowest = dup(ends[0]);
	struct rlimit limit;
	struct mail mail;

	close(lowest);
	send_counters(2);
	assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ lowest + 1, limit.rlim_max });

	int error = mail_receive(ends[1], &mail);

	setrlimit(RLIMIT_NOFILE, &limit);
	assert_int_equal(error, -EMFILE);
	assert_int_equal(fcntl(lowest, F_GETFD), -1);
}

static void test_a_departed_end_gives_epipe_and_no_signal(void **state)
{
	struct mail mail = { .body = sample };

	/* Left unread, it makes the close a reset. */
	assert_int_equal(mail_send(ends[1], &mail), 0);
	close(ends[0]);
	ends[0] = -1;
	assert_int_equal(mail_receive(ends[1], &mail), -EPIPE);
	assert_int_equal(mail_receive(ends[1], &mail), -EPIPE);
	assert_int_equal(mail_send(ends[1], &mail), -EPIPE);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, open_ends, close_ends)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_a_short_or_huge_body_is_invalid_and_spoils_no_other),
		TEST(test_a_longer_body_is_accepted_only_if_the_rest_is_zero),
		TEST(test_descriptors_arrive_in_order_and_close_on_exec),
		TEST(test_descriptors_that_do_not_all_fit_are_all_closed),
		TEST(test_a_departed_end_gives_epipe_and_no_signal),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
