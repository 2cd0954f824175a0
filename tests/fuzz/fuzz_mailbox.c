/* Any mail is refused or read as it was sent, and leaves no descriptor behind. */

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "carrier/mailbox.h"
#include "fuzz.h"

#define FDS_MAX (2 * MEMBER_FDS)

/* Whoever reads /proc/PID/fdinfo keeps the file open for a moment. */
#define CLOSE_LIMIT_MS 10000

static void send_with_fds(int socket, const uint8_t *bytes, size_t length, int fd, size_t fd_count)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(FDS_MAX * sizeof(int))] = { 0 };
	struct cmsghdr header = { CMSG_LEN(fd_count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
	struct iovec body = { (void *)bytes, length };
	struct msghdr message = { .msg_iov = &body,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = CMSG_SPACE(fd_count * sizeof(int)) };

	memcpy(control, &header, sizeof(header));
	for (size_t i = 0; i < fd_count; i++)
		memcpy(control + CMSG_LEN(i * sizeof(int)), &fd, sizeof(fd));

	ssize_t sent = sendmsg(socket, &message, 0);

	assert(sent == (ssize_t)length);
}

/* The first byte says how many descriptors go with the rest. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
	int ends[2];
	int witness[2];
	struct mail mail;

	if (!length)
		return 0;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) ||
	    socketpair(AF_UNIX, SOCK_STREAM, 0, witness))
		abort();

	size_t fd_count = bytes[0] % (FDS_MAX + 1);

	send_with_fds(ends[0], bytes + 1, length - 1, witness[1], fd_count);
	close(witness[1]);
	if (mail_receive(ends[1], &mail) == 0) {
		assert(length > sizeof(mail.body) && mail.fd_count == fd_count);
		assert(memcmp(&mail.body, bytes + 1, sizeof(mail.body)) == 0);
		mail_close(&mail);
	}

	/* A hang-up shows that every copy of the other end is closed. */
	int hangups =
		TEMP_FAILURE_RETRY(poll(&(struct pollfd){ .fd = witness[0] }, 1, CLOSE_LIMIT_MS));

	assert(hangups == 1);
	close(witness[0]);
	close(ends[0]);
	close(ends[1]);
	return 0;
}
