#include "carrier/bypass.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HEADER_BYTES ((long)offsetof(struct bypass_message, bytes))

bool bypass_send(int fd, const struct envelope *envelope, uint32_t qpn, const uint8_t *bytes,
		 size_t length)
{
	struct iovec pieces[] = {
		{ (void *)envelope, sizeof(*envelope) },
		{ &qpn, sizeof(qpn) },
		{ (void *)bytes, length },
	};
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = ARRAY_SIZE(pieces) };

	return syscall(SYS_sendmsg, fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

long bypass_receive(int fd, struct bypass_message *message)
{
	long length =
		syscall(SYS_recvfrom, fd, message, sizeof(*message), MSG_DONTWAIT, NULL, NULL);

	if (length < 0 && errno == EAGAIN)
		return -EAGAIN;
	return length < HEADER_BYTES ? -EPIPE : length - HEADER_BYTES;
}
