// Decides whether a batch is applied, before any stored value changes. Every index is checked, and keys
// are given slots until the rest would fit even if all were new. A rejected batch frees the slots that it
// took, which restores the table exactly: no older key's probes passed over them.
#include "sparse/_cuda/batch.cuh"

enum Verdict { ACCEPTED = 1, BAD_INDEX, NO_ROOM };

// Within its capacity at most 3/4 of a table's buckets are full, so this many in a row have a chance of
// under 10^-15 unless the batch has overfilled it.
constexpr u32 PATIENCE = 128;

// What is known of an update: its key, if positive, or else its slot and whether it took that slot.
struct Note {
  i64 word;
  static DEVICE Note of(Place place) { return {~(i64(place.slot) << 1 | place.created)}; }
  DEVICE bool placed() const { return word < 0; }
  DEVICE u32 slot() const { return ~word >> 1; }
  DEVICE bool created() const { return placed() && !(word & 1); }
  // Equal for two updates of a key, if both are placed or neither is.
  DEVICE i64 name() const { return placed() ? word | 1 : word; }
};

// The notes of the updates from `first` on.
struct Notes {
  Note* notes;
  i64 first;
  DEVICE Note& operator[](i64 update) const { return notes[update - first]; }
};

DEVICE int leader_of(u32 peers) { return __ffs(peers) - 1; }

struct Admission {
  const Table& table;
  const IndicesArgs& batch;
  Team& team;
  Notes notes;
  int reduce;
  i64 stored;  // entries before the batch
  i64 created = 0;  // by the whole team, as of its last meeting
  u32 created_here = 0;

  DEVICE Admission(const Table& table, const IndicesArgs& batch, Team& team, Notes notes, int reduce)
      : table(table), batch(batch), team(team), notes(notes), reduce(reduce), stored(table.header.stored) {}

  // The whole warp calls this, with key 0 in idle lanes. One lane probes for each distinct key.
  DEVICE Note place(i64 key, bool& crowded) {
    const int leader = leader_of(__match_any_sync(ALL_LANES, key));
    Place found = {0, false};
    if (key && leader == lane()) found = table.find_or_claim(key, PATIENCE);
    created_here += found.created;
    const i64 payload = ROWS ? claim_row(found.created) : bits_of(identity(reduce));
    if (found.created && payload) table.payload(found.slot) = payload;
    crowded = __ballot_sync(ALL_LANES, found.slot == NOWHERE);
    found.slot = __shfl_sync(ALL_LANES, found.slot, leader);
    return Note::of(found);
  }

  DEVICE i64 claim_row(bool wanted) {
    const u32 claims = __ballot_sync(ALL_LANES, wanted);
    u64 first = 0;
    if (claims && lane() == 0) first = atomicAdd(&table.header.claimed_rows, u64(__popc(claims)));
    return stored + __shfl_sync(ALL_LANES, first, 0) + __popc(claims & ((1u << lane()) - 1));
  }

  // A barrier that also sums the new keys and shares the failures.
  DEVICE Verdict meet(bool bad, bool crowded) {
    u64 sum = team.block.reduce<Tally>(u64(bad) << 48 | u64(crowded) << 32 | created_here);
    sum = u64(sum >> 48 != 0) << 48 | u64((sum >> 32 & 0xffff) != 0) << 40 | u32(sum);
    if (team.blocks > 1) sum = team.meet(sum);
    created = sum & ((1ULL << 40) - 1);
    if (sum >> 48) return BAD_INDEX;
    return sum >> 40 || stored + created > table.header.capacity ? NO_ROOM : ACCEPTED;
  }

  // With `place_all`, every note of an accepted batch is placed.
  DEVICE Verdict decide(bool place_all) {
    const i64 count = batch.length, room = table.header.capacity - stored, excess = max(count - room, 0LL);
    // Placing costs a second trip to the table. This many are enough if up to a fifth of them are new.
    const i64 head = place_all ? count : min(count, (excess + excess / 4 + 31) / 32 * 32);
    bool bad = false, crowded = false;
    for (i64 update : grid_stride(team.blocks, count)) {
      Note note = {update < count ? key_at(batch, table.header, update) : 0};
      if (update < count && !note.word && !bad) {
        bad = true;
        atomicMax(&table.header.first_bad, count - update);
      }
      if (update - lane() < head && !crowded) note = place(note.word, crowded);
      if (update < count) notes[update] = note;
    }
    Verdict verdict = meet(bad, crowded);
    if (verdict == ACCEPTED && created + count - head > room) {
      for (i64 update : grid_stride(team.blocks, count)) {
        if (update < head) continue;
        const Note note = place(update < count ? notes[update].word : 0, crowded);
        if (update < count) notes[update] = note;
        if (crowded) break;
      }
      verdict = meet(false, crowded);
    }
    if (verdict != ACCEPTED && created) free_new_slots();
    return verdict;
  }

  DEVICE void free_new_slots() {
    for (i64 update : grid_stride(team.blocks, batch.length)) {
      if (update >= batch.length || !notes[update].created()) continue;
      const u32 slot = notes[update].slot();
      table.key(slot) = table.payload(slot) = 0;
    }
  }
};
