// Finds the stretches' maxima with the whole GPU, for SURVEY_HEADS of a row's query heads at once.
#include "attention/_cuda/maxima.cuh"

struct SurveyArgs {
  IndexArgs index;
  BudgetArgs budget;
  const Query* query;
  i64 splits;  // blocks to a table
  u32* maxima;
  i64 maxima_stride;
  char* tables;  // room for each block's, if TABLE_SPILLS from shared memory
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void survey_keys(const __grid_constant__ SurveyArgs args) {
  constexpr u32 TILES = (GROUP + SURVEY_HEADS - 1) / SURVEY_HEADS;
  const u32 splits = args.splits, tile = blockIdx.x / splits, row = tile / TILES, member = tile % TILES * SURVEY_HEADS;
  const int heads = GROUP % SURVEY_HEADS ? GROUP - member : SURVEY_HEADS;
  const i64 head = i64(row) * GROUP + member;
  const Tokens tokens(args.index, row);
  const Table<SURVEY_HEADS> table(TABLE_SPILLS ? args.tables + i64(blockIdx.x) * Table<SURVEY_HEADS>::BYTES
                                               : shared_memory());
  table.build(args.index, row, args.query + head * DIMENSIONS_IN_ALL, heads);
  const Contest contest(args.budget, tokens.count);
  if (!contest.stretches) return;
  find_maxima(table, runs_of(args.index, row), contest, blockIdx.x % splits * THREADS + threadIdx.x, splits * THREADS,
              args.maxima + head * args.maxima_stride, args.maxima_stride, heads);
}
