/* No rsocket can be made, so every descriptor is an ordinary one. rping waits on one this way. */

#include <poll.h>
#include <rdma/rsocket.h>

int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
	return poll(fds, nfds, timeout);
}
