package main

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"log"
	"net/url"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

// gate lets through only requests that are trusted, signed and fresh.
type gate struct {
	home string
	self *identity

	mutex    sync.Mutex
	seen     map[requestKey]*sighting
	prunedAt time.Time
}

type requestKey struct{ sender, id string }

type sighting struct {
	bodyDigest []byte
	sentAt     map[int64]bool
	last       time.Time
}

type call struct {
	self    *identity
	caller  string
	request *pb.Signed
	header  pb.Header
}

func (c *call) reply(message proto.Message) *pb.Signed {
	id := make([]byte, requestIDBytes)
	copy(id, c.header.RequestId)
	return c.self.sign(message, c.caller, id, digest(c.request.Header), time.Now())
}

// trusted reads the card from disk each time, so that deleting it takes effect at once.
func (g *gate) trusted(der []byte) (*card, error) {
	shown, err := x509.ParseCertificate(der)
	if now := time.Now(); err != nil || now.Before(shown.NotBefore) || now.After(shown.NotAfter) {
		return nil, errUntrusted
	}
	held, err := readCard(filepath.Join(g.home, "trusted", url.PathEscape(shown.Subject.CommonName)+".json"))
	if err != nil || !bytes.Equal(held.Certificate, der) {
		return nil, errUntrusted
	}
	return held, nil
}

func (g *gate) caller(ctx context.Context) (*card, error) {
	remote, _ := peer.FromContext(ctx)
	return g.trusted(remote.AuthInfo.(credentials.TLSInfo).State.PeerCertificates[0].Raw)
}

// handle reads a request into body and runs answer. Any error becomes a signed refusal.
func (g *gate) handle(ctx context.Context, request *pb.Signed, body proto.Message, answer func(*call) error) error {
	c := &call{self: g.self, request: request}
	err := g.admit(ctx, c, body)
	if err == nil {
		err = answer(c)
	}
	if err == nil {
		return nil
	}
	refused := errInternal
	if !errors.As(err, &refused) {
		log.Print(err)
	}
	evidence := c.reply(&pb.Refusal{Reason: refused.reason, Detail: refused.detail})
	grpc.SetTrailer(ctx, metadata.Pairs("peer-reason", refused.reason.String(), "peer-refusal-bin", string(marshal(evidence))))
	return status.Error(refused.status, refused.detail)
}

func (g *gate) unary(ctx context.Context, request *pb.Signed, body proto.Message, answer func(*call) (*pb.Signed, error)) (reply *pb.Signed, err error) {
	err = g.handle(ctx, request, body, func(c *call) (err error) {
		reply, err = answer(c)
		return err
	})
	return reply, err
}

func (g *gate) admit(ctx context.Context, c *call, body proto.Message) error {
	caller, err := g.caller(ctx)
	if err != nil {
		return err
	}
	c.caller = caller.id
	now := time.Now()
	if err := verify(c.request, caller, g.self.id(), now, &c.header, body); err != nil {
		return err
	}
	return g.remember(&c.header, now)
}

// remember makes checks 10 and 11.
func (g *gate) remember(header *pb.Header, now time.Time) error {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if now.Sub(g.prunedAt) > time.Minute {
		g.prunedAt = now
		for key, earlier := range g.seen {
			if now.Sub(earlier.last) > 2*maxSkew { // it may have been dated maxSkew ahead
				delete(g.seen, key)
			}
		}
	}
	key := requestKey{header.Sender, string(header.RequestId)}
	if g.seen[key] == nil {
		g.seen[key] = &sighting{bodyDigest: header.BodyDigest, sentAt: map[int64]bool{}}
	}
	earlier := g.seen[key]
	if !bytes.Equal(earlier.bodyDigest, header.BodyDigest) {
		return errReused
	}
	if earlier.sentAt[header.SentAt] {
		return errReplayed
	}
	earlier.sentAt[header.SentAt], earlier.last = true, now
	return nil
}
