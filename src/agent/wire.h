/*
 * The agent's side of the wire. For each address and port it keeps a SO_REUSEPORT group, steered
 * by destination QP. The first socket is its own, and gets whatever is for no process's socket.
 *
 * Port 4791 is opened only for processes that asked for the network. Packets within the host use a
 * private port, which accepts nothing from any interface but loopback.
 */
#pragma once

#include "agent/fabric.h"
#include "packet/packet.h"

/* Opens the agent's socket at @address, and with @member gives that process one too, in @answer. */
int wire_open(struct fabric *fabric, const struct in6_addr *address, bool is_private,
	      const struct member *member, struct mail *answer);

/* Makes the socket pair of a new member, and returns the end for the process. */
int wire_open_bypass(struct fabric *fabric, struct member *member);

/* Call after a block of QP numbers has been leased. */
void wire_steer(struct fabric *fabric);

/* Joins the IP group of a multicast GID, on the interface of the main address. */
int wire_join_group(struct fabric *fabric, const struct in6_addr *group);

/* Leaves the IP groups to which no QP is attached any longer. */
void wire_prune_groups(struct fabric *fabric);

/* Call once the directory has forgotten the process. */
void wire_forget(struct fabric *fabric, uint32_t process);

/* Sends from the socket that the envelope's source and source port name. */
int wire_send(struct fabric *fabric, const struct envelope *envelope, const struct packet *packet);

/* Sends the ACKs that a process may have owed when it ended. See transport/testament.h. */
void wire_execute_testaments(struct fabric *fabric, const struct member *member);

void wire_destroy(struct fabric *fabric);
