/* A process's connection to its agent. */
#pragma once

#include <pthread.h>

#include "carrier/directory.h"
#include "carrier/mailbox.h"

struct membership {
	pthread_mutex_t lock; /* Held from a question to its answer. */
	int socket;
	int bypass;
	uint32_t process;
	struct directory *directory;
};

/* Sends MAIL_JOIN, after starting the agent if there is none. A failure is logged. */
int membership_join(struct membership *membership, const struct settings *settings,
		    const struct mail *introduction);

/* The agent then treats the process as dead, so no thread may still be sending. */
void membership_leave(struct membership *membership);

/* Replaces @mail by its answer, and returns that answer's error, or -EIO if the agent is gone. */
int membership_ask(struct membership *membership, struct mail *mail);

/*
 * Keeps the other atomics of the fabric off a word. Nobody waits long for that: a holder that is
 * stopped stalls the atomics that hash to its lock, and one that has died loses it.
 */
bool membership_lock_word(const struct membership *membership, uint64_t address);
void membership_unlock_word(const struct membership *membership, uint64_t address);
