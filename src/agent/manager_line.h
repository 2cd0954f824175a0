/* The agent's end of carrier/cm_line.h: a process's bindings, its calls, and notices for it. */
#pragma once

#include "agent/fabric.h"
#include "transport/cm.h"

/* Serves MAIL_CM_LINE, and on success takes the request's descriptors and ends any older line. */
int line_open(struct fabric *fabric, struct member *member, struct mail *request);

/* Frees the member's ports and ends its connections, if it has a line. */
void line_close(struct fabric *fabric, struct member *member);

/* Operations of the agent's struct cm. */
enum cm_verdict line_admit(struct cm *cm, struct cm_connection *connection,
			   const struct cm_message *request);
void line_report(struct cm *cm, struct cm_connection *connection, enum cm_event event,
		 const struct cm_message *message);
