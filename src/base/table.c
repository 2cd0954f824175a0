#include "base/table.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

/* While fresh numbers last, this many freed ones rest before the oldest is used again. */
#define RESTING_NUMBERS 1024

void table_supply(struct table *table, uint32_t first, uint32_t count)
{
	assert(table->fresh == table->fresh_end);
	table->fresh = first;
	table->fresh_end = first + count;
}

static int take_fresh(struct table *table)
{
	if (!table_cell(table, table->fresh)) {
		struct table_cell *page = calloc(TABLE_PAGE_CELLS, sizeof(*page));

		if (!page)
			return -ENOMEM;
		store_release(&table->pages[table->fresh / TABLE_PAGE_CELLS], page);
	}
	return (int)table->fresh++;
}

static int take_oldest_free(struct table *table)
{
	uint32_t number = table->free_first;

	table->free_first = table_cell(table, number)->next_free;
	table->free_count--;
	return (int)number;
}

int table_insert(struct table *table, void *object)
{
	int number = -ENOSPC;

	if (table->fresh != table->fresh_end && table->free_count <= RESTING_NUMBERS)
		number = take_fresh(table);
	else if (table->free_count)
		number = take_oldest_free(table);
	if (number >= 0)
		store_release(&table_cell(table, number)->object, object);
	return number;
}

void table_remove(struct table *table, uint32_t number)
{
	struct table_cell *cell = table_cell(table, number);

	store_relaxed(&cell->tag, 0);
	store_relaxed(&cell->object, NULL);
	if (table->free_count++)
		table_cell(table, table->free_last)->next_free = number;
	else
		table->free_first = number;
	table->free_last = number;
}

void table_destroy(struct table *table)
{
	for (size_t page = 0; page < TABLE_PAGES; page++)
		free(table->pages[page]);
}
