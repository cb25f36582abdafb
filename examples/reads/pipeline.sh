#!/usr/bin/env bash
# Align, sort and merge paired reads, in three lines that return at once.
#
#     sudo apt-get install bwa samtools
#     examples/reads/make_reads.py
#     examples/reads/pipeline.sh --scheduler slurm --cores 4 --walltime 1h
#     hpcdispatch status run --watch
#
# Each sample is sorted as soon as it is aligned, and all stages share the first line's jobs. Run it
# again after a sample has changed or been added: only that sample and the merge are redone.
set -e

hpcdispatch submit run --detach --name align "$@" --task-cores 2 \
    --files 'reads/{sample}_R1.fq.gz' --inputs 'reads/{sample}_R?.fq.gz' \
    --stdout 'aligned/{sample}.sam' \
    -- bwa mem -t '{cores}' genome.fa 'reads/{sample}_R1.fq.gz' 'reads/{sample}_R2.fq.gz'

hpcdispatch submit run --detach --name sort \
    --files 'aligned/{sample}.sam' --stdout 'sorted/{sample}.bam' \
    -- samtools sort 'aligned/{sample}.sam'

hpcdispatch submit run --detach --name merge \
    --inputs 'sorted/*.bam' --stdout all.bam \
    --shell 'samtools merge - sorted/*.bam'
