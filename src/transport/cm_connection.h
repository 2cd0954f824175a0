/* Inside the connection manager: finding connections, and the steps that change their state. */
#pragma once

#include "transport/cm.h"

/* Has a local ID that is not in use. NULL if there is no memory. */
struct cm_connection *cm_connection_create(struct cm *cm, const struct cm_path *path);
void cm_connection_free(struct cm *cm, struct cm_connection *connection);

/* A connection is found only by the path that it has, so no other peer can touch it. */
struct cm_connection *cm_index_find(struct cm *cm, enum cm_index index, const struct cm_path *path,
				    uint32_t number);
void cm_index_add(struct cm *cm, enum cm_index index, struct cm_connection *connection);

/* Harmless if it is not there. */
void cm_index_remove(struct cm *cm, enum cm_index index, struct cm_connection *connection);

/* Fills in the IDs and the transaction. */
struct cm_message cm_message_for(const struct cm_connection *connection, enum cm_type type);

void cm_send_once(struct cm *cm, const struct cm_path *path, const struct cm_message *message);
void cm_send_and_keep(struct cm *cm, struct cm_connection *connection,
		      const struct cm_message *message);
void cm_send_again(struct cm *cm, struct cm_connection *connection);

/* Enters @state, and repeats the message until the state is left or the peer's time is up. */
void cm_send_until_answered(struct cm *cm, struct cm_connection *connection, enum cm_state state,
			    const struct cm_message *message, uint64_t now_ns);

/* The peer has asked for the time that @timeout is the code of, for each try. */
void cm_wait_longer(struct cm_connection *connection, uint8_t timeout, uint64_t now_ns);

/* No one listens yet. Says whether the request will be tried again all the same. */
bool cm_wait_for_listener(struct cm *cm, struct cm_connection *connection, uint64_t now_ns);

/* Enters a state that has no deadline. */
void cm_enter(struct cm_connection *connection, enum cm_state state);

/* Does nothing for a connection that was released. */
void cm_report(struct cm *cm, struct cm_connection *connection, enum cm_event event,
	       const struct cm_message *message);

/* The passive side has learnt that its reply arrived. */
void cm_become_established(struct cm *cm, struct cm_connection *connection, uint64_t now_ns);

/* These three free a connection that was released, if nothing remains to be done for it. */

void cm_enter_time_wait(struct cm *cm, struct cm_connection *connection, uint64_t now_ns);

/* Sends @answer unless it is NULL, and for a while gives it to a peer that asks again. */
void cm_close(struct cm *cm, struct cm_connection *connection, const struct cm_message *answer,
	      uint64_t now_ns);

/* Closes with a REJ that says that this side waits no longer. */
void cm_give_up(struct cm *cm, struct cm_connection *connection, uint64_t now_ns);
