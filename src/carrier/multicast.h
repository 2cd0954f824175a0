/* Attaching QPs to multicast groups, which the agent keeps. All of these need nic->lock. */
#pragma once

#include "device/qp.h"

/* Attaching twice is the same as attaching once. */
int multicast_attach(struct qp *qp, const struct in6_addr *group);
int multicast_detach(struct qp *qp, const struct in6_addr *group);
void multicast_detach_all(struct qp *qp);
