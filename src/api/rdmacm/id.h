/* Making and freeing ids. */
#pragma once

#include "api/rdmacm/cma.h"

/* Needs the lock. With no @channel the id is synchronous. With no @type it has that of @space. */
int cma_id_create(struct rdma_event_channel *channel, enum rdma_port_space space,
		  enum ibv_qp_type type, struct cma_id **id);

/* Needs the lock, which it gives up while events of the id are not acknowledged. */
int cma_id_destroy(struct cma_id *id);
