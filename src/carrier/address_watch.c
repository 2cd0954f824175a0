#include "carrier/address_watch.h"

#include <linux/rtnetlink.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/log.h"
#include "carrier/udp.h"

/* Within the host any MTU will do. */
static void follow_mtu(int fd, struct nic *nic)
{
	if (nic->settings.network)
		nic->active_mtu = udp_mtu_code(fd, nic->gids.entries[0].ifname);
}

int address_watch_open(struct nic *nic)
{
	struct sockaddr_nl groups = {
		.nl_family = AF_NETLINK,
		.nl_groups =
			RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR | RTMGRP_IPV4_ROUTE,
	};
	int fd = fd_adopt(
		socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE));
	int error = fd < 0 ? fd : 0;

	/* In this order, so that no change falls between the two. */
	if (!error && bind(fd, (struct sockaddr *)&groups, sizeof(groups)))
		error = -errno;
	if (!error)
		error = settings_read_gids(&nic->settings, &nic->gids);
	if (!error) {
		follow_mtu(fd, nic);
		return fd;
	}
	log_error("cannot read this host's addresses through netlink: %s", strerror(-error));
	fd_close(fd);
	return error;
}

bool address_watch_refresh(int fd, struct nic *nic)
{
	struct gid_table table;
	bool any = false;
	char discarded;

	/* What the messages say does not matter, so neither does losing some. */
	while (recv(fd, &discarded, sizeof(discarded), 0) > 0 || errno == ENOBUFS)
		any = true;
	if (any && !settings_read_gids(&nic->settings, &table) &&
	    memcmp(&table, &nic->gids, sizeof(table)) != 0) {
		nic->gids = table;
		nic_announce(nic, IBV_EVENT_GID_CHANGE);
	}
	if (any)
		follow_mtu(fd, nic);
	return any;
}
