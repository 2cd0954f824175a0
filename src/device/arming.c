#include "device/arming.h"

#include "base/clock.h"
#include "base/fd.h"
#include "device/notice.h"

void arming_arm(struct arming *arming, enum arming_mode mode)
{
	uint64_t state = arming->state;

	while (!atomic_compare_exchange_weak(&arming->state, &state,
					     max_u64(state, state - state % ARMING_MODES + mode)))
		continue;
}

void arming_ring(struct peer *peer, struct arming *arming)
{
	if (peer->owner == peer->viewer) {
		eventfd_signal(arming->channel_fd, 1);
	} else if (!peer->signal_channel(peer, arming->channel)) {
		notice_cqs(peer);
		return;
	}

	/* The owner may have rung in our place, and counted that. */
	uint64_t rung = arming->rung;

	while (rung < arming_fired(arming) &&
	       !atomic_compare_exchange_weak(&arming->rung, &rung, rung + 1))
		continue;
}

static bool disarm(struct arming *arming)
{
	uint64_t state = arming->state;

	do {
		if (state % ARMING_MODES == ARMED_FOR_NONE)
			return false;
		store_relaxed(&arming->fired_ns, clock_now_ns());
		store_relaxed(&arming->held, 0);
	} while (!atomic_compare_exchange_weak(&arming->state, &state,
					       state - state % ARMING_MODES + ARMING_MODES));
	return true;
}

static void have_unrung_watched(struct peer *peer, struct arming *arming)
{
	if (arming->rung < arming_fired(arming) && !arming->is_watched)
		notice_cqs(peer);
}

void arming_fire(struct peer *peer, struct arming *arming)
{
	if (disarm(arming))
		arming_ring(peer, arming);
	have_unrung_watched(peer, arming);
}

/* Counts an entry against the moderation, and says whether its event must wait. */
static bool hold(struct peer *peer, struct arming *arming)
{
	uint32_t hold_count = load_relaxed(&arming->hold_count);

	if (!hold_count)
		return false;
	if (!arming->held)
		arming->held_since_ns = clock_now_ns();
	if (++arming->held >= hold_count)
		return false;
	if (!arming->is_timed)
		notice_cqs(peer);
	return true;
}

void arming_trigger(struct peer *peer, struct arming *arming, bool urgent)
{
	enum arming_mode needed = urgent ? ARMED_FOR_SOLICITED : ARMED_FOR_NEXT;

	if (arming->state % ARMING_MODES < needed)
		have_unrung_watched(peer, arming);
	else if (!hold(peer, arming))
		arming_fire(peer, arming);
}
