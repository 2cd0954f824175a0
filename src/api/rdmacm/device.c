#include "api/rdmacm/device.h"

#include <fcntl.h>
#include <search.h>
#include <stdlib.h>

#include "api/rdmacm/event.h"
#include "api/rdmacm/reasons.h"
#include "base/fd.h"
#include "base/thread.h"
#include "carrier/adapter.h"
#include "device/tally.h"

#define READER_STACK_BYTES (256 * 1024)

/* The verbs may learn of an agent's death a moment later, and until then reuse its adapter. */
#define OPEN_TRIES 100
#define OPEN_PAUSE_NS (5 * NS_PER_MS)

#define MEMORY_PAUSE_NS NS_PER_MS

static struct cma_device *devices[DEVICES_MAX];
static int device_count;

static void close_all(const int fds[CM_LINE_FDS])
{
	for (int i = 0; i < CM_LINE_FDS; i++)
		fd_close(fds[i]);
}

static int deliver(struct cma_device *device, const struct cm_notice *notice)
{
	bool is_request = notice->event == CM_EVENT_REQUEST;
	struct cma_seat **seat = tfind(is_request ? &notice->listener : &notice->handle,
				       &device->by_handle, cm_compare_handles);

	if (seat && (!is_request || (*seat)->id->state == CMA_LISTENING))
		return cma_post_notice((*seat)->id, device, notice);
	if (is_request)
		cma_release_handle(device, notice->handle);
	return 0;
}

static void lose(struct cma_device *device)
{
	device->is_lost = true;
	close_all(device->fds);
	list_for_each(struct cma_seat, seat, &device->seats, device_node)
		cma_post(seat->id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, NULL);
}

/* A thread, so that a channel can be an eventfd, whose read() treats signals as Linux's does. */
static void *read_notices(void *argument)
{
	struct cma_device *device = argument;
	struct cm_notice notice;

	pthread_setname_np(pthread_self(), "uroce-cm");
	while (!cm_line_receive(device->fds[CM_LINE_NOTICES], &notice, sizeof(notice), 0)) {
		/* No call could report the loss, and the program might wait for this for ever. */
		while (with_cma(deliver(device, &notice)) == -ENOMEM)
			sleep_ns(MEMORY_PAUSE_NS);
	}
	with_cma((lose(device), 0));
	return NULL;
}

static int start_reader(struct cma_device *device)
{
	pthread_t thread;

	return thread_start(&thread, READER_STACK_BYTES, read_notices, device)
		       ?: -pthread_detach(thread);
}

static int open_pair(int *ours, int *theirs)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return -errno;
	*ours = fd_adopt(ends[0]);
	*theirs = fd_adopt(ends[1]);
	return *ours < 0 || *theirs < 0 ? -EMFILE : 0;
}

static int open_line(struct cma_device *device)
{
	struct mail mail = { .body.type = MAIL_CM_LINE, .fd_count = CM_LINE_FDS };
	int theirs[CM_LINE_FDS] = { -1, -1 };
	int error = 0;

	memcpy(device->fds, theirs, sizeof(theirs));
	for (int i = 0; !error && i < CM_LINE_FDS; i++)
		error = open_pair(&device->fds[i], &theirs[i]);
	memcpy(mail.fds, theirs, sizeof(theirs));
	if (!error)
		error = membership_ask(&to_adapter(nic_of(device->verbs))->membership, &mail);
	close_all(theirs);
	if (!error)
		error = start_reader(device);
	if (error)
		close_all(device->fds);
	return error;
}

static int device_init(struct cma_device *device, struct ibv_device *ibv)
{
	list_init(&device->seats);
	device->verbs = ibv_open_device(ibv);
	if (!device->verbs)
		return -errno;
	device->pd = ibv_alloc_pd(device->verbs);

	int error = device->pd ? open_line(device) : -errno;

	if (error)
		ibv_close_device(device->verbs);
	else /* This one is not the program's to destroy. */
		tally_object(nic_of(device->verbs), OBJECT_PD, -1);
	return error;
}

static int device_open(struct ibv_device *ibv, struct cma_device **opened)
{
	struct cma_device *device = calloc(1, sizeof(*device));
	int error = device ? device_init(device, ibv) : -ENOMEM;

	for (int tries = 1; error == -EIO && tries < OPEN_TRIES; tries++) {
		sleep_ns(OPEN_PAUSE_NS);
		error = device_init(device, ibv);
	}
	if (error)
		free(device);
	else
		*opened = device;
	return error;
}

static int open_first_time(void)
{
	int count;
	struct ibv_device **list = ibv_get_device_list(&count);
	int error = 0;

	if (!list)
		return -errno;
	for (int i = 0; !error && i < count; i++)
		error = devices[i] ? 0 : device_open(list[i], &devices[i]);
	ibv_free_device_list(list);
	device_count = error ? 0 : count;
	return error;
}

int cma_open_devices(struct cma_device *const **list)
{
	int error = device_count ? 0 : open_first_time();

	for (int i = 0; !error && i < device_count; i++) {
		if (devices[i]->is_lost)
			error = device_open(devices[i]->verbs->device, &devices[i]);
	}
	if (list)
		*list = devices;
	return error ? error : device_count;
}

void cma_forget_devices(void)
{
	memset(devices, 0, sizeof(devices));
	device_count = 0;
}

const struct settings *cma_settings(const struct cma_device *device)
{
	return &nic_of(device->verbs)->settings;
}

void cma_read_gids(const struct cma_device *device, struct gid_table *gids)
{
	struct nic *nic = nic_of(device->verbs);

	nic_lock(nic);
	nic->ops->refresh_gids(nic);
	*gids = nic->gids;
	nic_unlock(nic);
}

int cma_default_xrcd(const struct cma_id *id, struct ibv_xrcd **xrcd)
{
	struct ibv_xrcd_init_attr unnamed = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};

	list_for_each(struct cma_seat, seat, &id->seats, id_node) {
		struct cma_device *device = seat->device;

		if (device->verbs != id->rdma.verbs)
			continue;
		if (!device->xrcd)
			device->xrcd = ibv_open_xrcd(device->verbs, &unnamed);
		*xrcd = device->xrcd;
		return *xrcd ? 0 : -errno;
	}
	return refuse(-EINVAL, "the id has lost its device, with its channel");
}

int cma_call(struct cma_device *device, const struct cm_call *call, struct cm_answer *answer)
{
	int fd = device->fds[CM_LINE_CALLS];
	struct cm_answer unwanted;

	if (device->is_lost)
		return cma_refuse_call(call, -ENODEV);
	answer = answer ? answer : &unwanted;

	int error = cm_line_send(fd, call, sizeof(*call), 0)
			    ?: cm_line_receive(fd, answer, sizeof(*answer), 0) ?: answer->error;

	return error ? cma_refuse_call(call, error == -EPIPE ? -ENODEV : error) : 0;
}

void cma_release_handle(struct cma_device *device, uint64_t handle)
{
	cma_call(device, &(struct cm_call){ .type = CM_CALL_RELEASE, .handle = handle }, NULL);
}

int cma_seat_add(struct cma_id *id, struct cma_device *device, uint64_t handle)
{
	struct cma_seat *seat = malloc(sizeof(*seat));

	if (seat)
		*seat = (struct cma_seat){ .handle = handle, .device = device, .id = id };
	if (!seat || !tsearch(seat, &device->by_handle, cm_compare_handles)) {
		cma_release_handle(device, handle);
		free(seat);
		return -ENOMEM;
	}
	list_append(&device->seats, &seat->device_node);
	list_append(&id->seats, &seat->id_node);
	return 0;
}

void cma_seats_release(struct cma_id *id, const struct cma_device *kept)
{
	list_for_each(struct cma_seat, seat, &id->seats, id_node) {
		if (seat->device == kept)
			continue;
		cma_release_handle(seat->device, seat->handle);
		tdelete(seat, &seat->device->by_handle, cm_compare_handles);
		list_remove(&seat->device_node);
		list_remove(&seat->id_node);
		free(seat);
	}
}

int cma_call_for(struct cma_id *id, struct cm_call *call)
{
	if (list_is_empty(&id->seats))
		return cma_refuse_call(call, -EINVAL);
	list_for_each(struct cma_seat, seat, &id->seats, id_node) {
		call->handle = seat->handle;

		int error = cma_call(seat->device, call, NULL);

		if (error)
			return error;
	}
	return 0;
}

static int list_contexts(struct ibv_context **contexts)
{
	int count = cma_open_devices(NULL);

	for (int i = 0; i < count; i++)
		contexts[i] = devices[i]->verbs;
	return count;
}

struct ibv_context **rdma_get_devices(int *count)
{
	if (count)
		*count = 0;
	ENTER(CALL_rdma_get_devices, as_null);

	struct ibv_context **contexts = calloc(DEVICES_MAX + 1, sizeof(struct ibv_context *));
	int listed = contexts ? with_cma(list_contexts(contexts)) : -ENOMEM;

	if (count && listed > 0)
		*count = listed;
	return as_object(contexts, listed < 0 ? listed : 0);
}

void rdma_free_devices(struct ibv_context **contexts)
{
	free(contexts);
}
