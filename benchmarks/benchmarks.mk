# The comparisons of docs/performance.md. `make benchmarks` runs them in turn, and `make benchmark-sft` one of them.
# Name your own copies of the data sets with GSM8K=, ALPACA= and WIKITEXT=.
COPIES := $(STROP_TEST_DATA)/data
GSM8K := $(if $(STROP_TEST_DATA),$(COPIES)/eval/gsm8k_train.jsonl,openai/gsm8k:main:train)
ALPACA := $(if $(STROP_TEST_DATA),$(COPIES)/instruct/alpaca_en_demo.json,yahma/alpaca-cleaned)
WIKITEXT := $(if $(STROP_TEST_DATA),$(COPIES)/text/wikitext2_valid.txt,Salesforce/wikitext:wikitext-2-v1:validation)
REPEATS ?= 2

# Their own pins would replace torch, so they come without them.
PEERS := trl==1.21.0 specforge==0.2.0 auto-round==0.16.1 py-cpuinfo==9.0.0
PEER_FOLDER := $$STROP_CACHE/$(subst $() ,-,$(PEERS))
WITH_PEERS := PYTHONPATH="$(PEER_FOLDER)" $(BIN)/python
RESULTS := runs/benchmarks
BENCHMARKS := $(addprefix benchmark-,qat sft draft live bench scaling)
.PHONY: benchmarks peers $(BENCHMARKS)
$(foreach name,GSM8K ALPACA WIKITEXT REPEATS,$(eval $(BENCHMARKS): export BENCHMARK_$(name) = $$(value $(name))))

# One after another even under -j, because each needs the whole machine.
benchmarks: ## Rerun the comparisons with llama.cpp, AutoRound, TRL, SpecForge and stock transformers
	@for each in $(BENCHMARKS); do $(MAKE) --no-print-directory $$each || exit; done

peers: $(VENV)/.jobs
	@test -d "$(PEER_FOLDER)" || { rm -rf "$(PEER_FOLDER).partial" \
		&& $(PIP) install --quiet --no-deps --target "$(PEER_FOLDER).partial" $(PEERS) \
		&& mv "$(PEER_FOLDER).partial" "$(PEER_FOLDER)"; }

benchmark-qat: peers $(VENV)/.llama-cpp
	$(WITH_PEERS) -m benchmarks.qat_sizes "$$BENCHMARK_GSM8K" "$$BENCHMARK_WIKITEXT" $(RESULTS)/qat

benchmark-sft: peers $(VENV)/.bitsandbytes
	$(WITH_PEERS) -m benchmarks.sft_speed "$$BENCHMARK_ALPACA" --rows 16 --repeats "$$BENCHMARK_REPEATS"
	$(BIN)/python -m benchmarks.sft_qlora "$$BENCHMARK_ALPACA" $(RESULTS)/sft

DRAFT := $(BIN)/python -m jobs.draft --config smollm2-cpu --data "$$BENCHMARK_GSM8K" --overwrite --keep-passed
ADAPT := $(DRAFT) --model $(RESULTS)/draft-tuned/model --rows 128 --eval-rows 16 --max-steps 100 --eval-every 50 \
	--timed-prompts 1 --serve-with none --min-acceptance 1
benchmark-draft: peers $(VENV)/.llama-cpp
	$(DRAFT) --out $(RESULTS)/draft
	$(BIN)/python -m benchmarks.draft_passes $(RESULTS)/draft/target.gguf $(RESULTS)/draft/drafter.gguf 2> /dev/null
	$(BIN)/python -m benchmarks.draft_prompts > $(RESULTS)/sums.jsonl
	$(BIN)/python -m jobs.draft --data $(RESULTS)/sums.jsonl --max-new-tokens 40 --eval-tokens 40 --eval-rows 12 --anchors 24 \
		--taps 1,14,27 --served-prompts 12 --out $(RESULTS)/draft-narrow --overwrite --keep-passed
	$(BIN)/python -m jobs.sft --data "$$BENCHMARK_GSM8K" --max-steps 12 --lr 2e-4 --eval-rows 8 --samples 0 \
		--accuracy-rows 0 --out $(RESULTS)/draft-tuned --overwrite --keep-passed
	$(ADAPT) --init-drafter $(RESULTS)/draft --lr 5e-4 --out $(RESULTS)/draft-adapted
	$(ADAPT) --out $(RESULTS)/draft-afresh
	$(BIN)/python -m shared.engines.install sglang && $(BIN)/python -m benchmarks.draft_states
	$(WITH_PEERS) -m benchmarks.draft_speed $(RESULTS)/draft/regenerated.jsonl --rows 12 --repeats "$$BENCHMARK_REPEATS"

benchmark-live: $(VENV)/.jobs
	$(BIN)/python -m benchmarks.live_step 8838823
	$(BIN)/python -m benchmarks.live_forgetting "$$BENCHMARK_WIKITEXT"
	for engine in sglang vllm; do \
		$(BIN)/python -m shared.engines.install $$engine && OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m benchmarks.live_update --engine $$engine \
			&& OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.live_traffic $$engine || exit; \
	done

benchmark-bench: $(VENV)/.jobs
	$(BIN)/python -m jobs.bench --model HuggingFaceTB/SmolLM2-135M --data "$$BENCHMARK_WIKITEXT" --dtype fp32 \
		--prefix-lengths 4096 --batch-sizes 4 --decode-steps 32 --quality-rows 4 --out $(RESULTS)/bench --overwrite

benchmark-scaling: $(VENV)/.jobs
	$(BIN)/python -m benchmarks.scaling
