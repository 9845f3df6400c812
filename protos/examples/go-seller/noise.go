package main

import (
	"bufio"
	"crypto/rand"
	"encoding/binary"
	"io"
	"math"
)

const (
	levels = 16
	empty  = 255
	// margin moves each probability towards more noise, by far more than rounding can take back.
	margin = 1 - 1e-9
)

var ladder = []float64{0.5, 1, 1.5, math.Log(10), 3, 3.5, math.Log(60), 5, 6, 7, 8}

// channel shows a cell's true level with probability keep, and otherwise a uniform one of k.
type channel struct {
	k    byte
	keep float64
}

// rungOf is the place of epsilon on the ladder, or -1.
func rungOf(epsilon float64) int {
	for rung, value := range ladder {
		if math.Abs(value-epsilon) <= 1e-9 {
			return rung
		}
	}
	return -1
}

// levelCost is the part of every ε that pays for the listing's centres and shares.
func levelCost(historyRows, columns int) float64 {
	m := float64(historyRows) / float64(columns)
	return math.Min(0.45, math.Max(250/m, math.Min(0.1, 8/math.Sqrt(m))))
}

func channels(historyRows, columns int) []channel {
	found, keep := make([]channel, len(ladder)), 1.0
	for rung := len(ladder) - 1; rung >= 0; rung-- {
		budget, k := (ladder[rung]-levelCost(historyRows, columns))/float64(columns), byte(2)
		for _, edge := range []float64{2.5, 4.5, 6} {
			if budget > edge {
				k *= 2
			}
		}
		keep = math.Min(keep, margin*math.Expm1(budget)/(math.Expm1(budget)+float64(k)))
		found[rung] = channel{k, keep}
	}
	return found
}

// dice draws from the operating system's generator. It takes no seed.
type dice struct{ source io.Reader }

func newDice() dice { return dice{bufio.NewReader(rand.Reader)} }

func (d dice) word() uint64 {
	var word [8]byte
	if _, err := io.ReadFull(d.source, word[:]); err != nil {
		panic(err)
	}
	return binary.LittleEndian.Uint64(word[:])
}

func (d dice) chance(probability float64) bool {
	return d.word()>>11 < uint64(probability*(1<<53))
}

// respond noises a true level into one code for each rung. Each rung sees only the rung above,
// so a rung and all below it tell no more than that rung alone.
func (d dice) respond(code byte, chain []channel) []byte {
	codes, above := make([]byte, len(chain)), channel{levels, 1}
	for rung := len(chain) - 1; rung >= 0; rung-- {
		here := chain[rung]
		if d.chance(here.keep / above.keep) {
			code /= above.k / here.k
		} else {
			code = byte(d.word()) % here.k
		}
		codes[rung], above = code, here
	}
	return codes
}

// noisyCount adds discrete Laplace noise, for a histogram that is ε-DP as a whole.
// A changed value moves two counts, so each gets half of ε.
func (d dice) noisyCount(count int, epsilon float64) int {
	again := math.Exp(-margin * epsilon / 2)
	for d.chance(again) {
		count++
	}
	for d.chance(again) {
		count--
	}
	return count
}
